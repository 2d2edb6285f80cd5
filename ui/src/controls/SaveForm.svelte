<!-- A form whose Save button, and the outcome of saving, stay in view while it scrolls. -->
<script lang="ts">
  import type { Snippet } from "svelte";
  import { overview } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { toFailure } from "../failure";

  type Props = {
    edited: boolean;
    /** What the fields hold. A refusal is shown only for as long as this stays the same. */
    edits?: unknown;
    testid: string;
    save: () => Promise<unknown>;
    /** Drops the edits, so that the fields show what the back end holds. */
    revert: () => void;
    children: Snippet;
  };
  let { edited, edits, testid, save, revert, children }: Props = $props();
  let phase = $state<"editing" | "saving" | "saved">("editing");
  let refusal = $state.raw<{ of: string; message: string } | null>(null);
  const contents = $derived(JSON.stringify(edits ?? null));
  const problem = $derived(refusal?.of === contents ? refusal.message : null);

  function discard() {
    [refusal, phase] = [null, "editing"];
    revert();
  }

  async function submit(event: SubmitEvent) {
    event.preventDefault();
    const sent = contents;
    phase = "saving";
    try {
      await save();
      await overview.refresh();
      // What was typed meanwhile is still to be saved.
      if (JSON.stringify(edits ?? null) === sent) discard();
      phase = "saved";
      shell.problem = null;
    } catch (thrown) {
      refusal = { of: sent, message: toFailure(thrown).message };
      phase = "editing";
    }
  }
</script>

<!-- Spell checking is off because it also curls the quotes in JSON. -->
<form onsubmit={submit} spellcheck="false" autocomplete="off" autocapitalize="off">
  <div class="groups">{@render children()}</div>
  <footer class={["inline", { edited }]}>
    <p
      class={["caption grow selectable", { danger: problem }]}
      role="status"
      data-testid="{testid}-status"
    >
      {problem ?? (edited ? "Unsaved changes" : phase === "saved" ? "Saved" : "")}
    </p>
    {#if edited}
      <button class="button" type="button" onclick={discard}>Revert</button>
      <button class="button primary" data-testid={testid} disabled={phase === "saving"}>Save</button
      >
    {/if}
  </footer>
</form>

<style>
  .groups {
    display: grid;
    gap: 22px;
  }
  .groups :global(.field) {
    scroll-margin-bottom: 60px;
  }
  footer {
    height: 16px;
    margin: 3px -4px -19px;
    padding: 0 4px 0 16px;
    background: var(--page);
  }
  .edited {
    position: sticky;
    bottom: 0;
    height: auto;
    margin-block: 0 -10px;
    padding-block: 10px;
  }
</style>
