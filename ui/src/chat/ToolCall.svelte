<script lang="ts">
  import Wrench from "@lucide/svelte/icons/wrench";
  import type { Approval, Call, CallState } from "../bindings";
  import Thumbnail from "./Thumbnail.svelte";

  const RUNNING: Record<CallState, string> = {
    pending: "Queued",
    waiting: "Needs your approval",
    running: "Running…",
    done: "Done",
    failed: "Failed",
    denied: "Not allowed",
  };
  const ENDED = { ...RUNNING, pending: "Not run", waiting: "Not run", running: "Stopped" };

  type Props = {
    call: Call;
    live: boolean;
    sees: boolean;
    onapproval: (approval: Approval) => void;
  };
  let { call, live, sees, onapproval }: Props = $props();
  const [server, tool] = $derived(call.origin ?? [null, call.name]);

  /** Characters that would hide or reorder what the user approves are spelled out. */
  const shown = $derived(
    call.arguments.replace(/\p{Cf}/gu, (hidden) => `\\u{${hidden.codePointAt(0)?.toString(16)}}`),
  );
</script>

<div class="stack call" data-testid="tool-call" data-state={call.state}>
  <div class="inline">
    <Wrench size={14} color="var(--muted)" />
    <p class="grow">
      <strong>{tool}</strong>{#if server}<span class="caption">&ensp;from {server}</span>{/if}
    </p>
    <span class={["caption", { danger: call.state === "failed" }]} role="status"
      >{(live ? RUNNING : ENDED)[call.state]}</span
    >
  </div>
  <!-- svelte-ignore a11y_no_noninteractive_tabindex (WebKit scrolls by keyboard only what has the focus) -->
  <pre class="code selectable" tabindex="0" data-testid="tool-arguments">{shown}</pre>
  {#if live && call.state === "waiting"}
    <div class="inline answers">
      <button class="button primary" data-testid="allow-once" onclick={() => onapproval("once")}
        >Allow once</button
      >
      <button class="button" data-testid="allow-always" onclick={() => onapproval("always")}
        >Always allow</button
      >
      <button class="button" data-testid="deny" onclick={() => onapproval("deny")}
        >Don’t allow</button
      >
    </div>
  {/if}
  {#if call.output}
    <details class="caption" open={call.state === "failed"}>
      <summary>Result</summary>
      <!-- svelte-ignore a11y_no_noninteractive_tabindex -->
      <pre class="code selectable" tabindex="0" data-testid="tool-result">{call.output}</pre>
    </details>
  {/if}
  {#if call.images.length > 0}
    <div class="inline answers">
      {#each call.images as id (id)}<Thumbnail {id} />{/each}
    </div>
    {#if !sees}<p class="caption" data-testid="image-unseen">
        The model cannot see images, and is told so.
      </p>{/if}
  {/if}
</div>

<style>
  .call {
    gap: 8px;
    padding: 10px 12px;
    border: 1px solid var(--line);
    border-radius: 10px;
    background: var(--group);
    font-size: 13px;
    overflow-wrap: anywhere;
  }
  pre {
    max-height: 220px;
    overflow-y: auto;
    color: var(--text);
    white-space: pre-wrap;
  }
  details pre {
    margin-top: 6px;
  }
  .answers {
    flex-wrap: wrap;
  }
</style>
