<script lang="ts">
  import RefreshCw from "@lucide/svelte/icons/refresh-cw";
  import type { Snippet } from "svelte";
  import { findModel } from "../app/backend.svelte";
  import type { Ending, Remedy, Reply } from "../bindings";
  import CopyButton from "../controls/CopyButton.svelte";
  import IconButton from "../controls/IconButton.svelte";
  import { formatStats } from "../format";
  import Markdown from "../markdown/Markdown.svelte";
  import Activity from "./Activity.svelte";
  import Remedies from "./Remedies.svelte";
  import ToolCall from "./ToolCall.svelte";
  import { chat } from "./chat.svelte";
  import type { View } from "./view.svelte";

  const ENDINGS: Record<Ending, string> = {
    stop: "",
    length: "Cut off at the length limit.",
    context_full: "Cut off, because the context was full.",
    call_limit: "Paused after 25 rounds of tool calls.",
    cancelled: "Stopped.",
  };

  type Props = {
    view: View;
    stored: Reply;
    message: number;
    latest: boolean;
    hasEarlierTurns: boolean;
    /** It stands beside another model's, so its author is its heading. */
    heading?: Snippet<[string]>;
    /** Goes in its footer. */
    children?: Snippet;
  };
  let { view, stored, message, latest, hasEarlierTurns, heading, children }: Props = $props();
  const progress = $derived(view.progress(stored));
  const reply = $derived(progress?.reply ?? stored);
  const { steps, summary, failure } = $derived(reply);
  const live = $derived(view.busy && !summary && !failure);
  const model = $derived(findModel(reply.model));
  const author = $derived(model ? reply.model.replace(model.id, () => model.name) : reply.model);
  const text = $derived(
    steps
      .map((step) => step.text)
      .filter(Boolean)
      .join("\n\n"),
  );
  const hasBegun = $derived(steps.some((step) => step.text || step.reasoning || step.calls.length));
  const problem = $derived(
    failure ??
      (summary?.finish === "context_full"
        ? {
            code: "context_length_exceeded",
            message: ENDINGS.context_full,
            context_window: summary.context_window,
          }
        : null),
  );
  const isOpen = $derived(latest && !view.busy);
  const last = $derived(steps.at(-1));
  const isWaiting = $derived(
    live && (progress?.prefilled != null || !(last?.text || last?.reasoning || last?.calls.length)),
  );

  const callsBefore = (step: number) =>
    steps.slice(0, step).reduce((sum, { calls }) => sum + calls.length, 0);

  function retry(remedy: Remedy | null) {
    void view.act(
      hasBegun
        ? { type: "continue", reply: reply.id, remedy }
        : { type: "regenerate", message, remedy },
    );
  }
</script>

<div class="stack">
  {@render heading?.(author)}
  {#each steps as step, index (index)}
    {#if step.reasoning}
      <details class="caption">
        <summary
          >{live && step === last && !step.text && !step.calls.length
            ? "Thinking…"
            : "Reasoning"}</summary
        >
        <p class="reasoning selectable" data-testid="reasoning">{step.reasoning.trim()}</p>
      </details>
    {/if}
    {#if step.text && (step !== last || step.calls.length > 0)}
      <div class="selectable"><Markdown text={step.text} /></div>
    {/if}
    {#each step.calls as call, number (number)}
      <ToolCall
        {call}
        {live}
        sees={model?.kind !== "llm"}
        onapproval={(approval) =>
          view.act({
            type: "approve",
            reply: reply.id,
            call: callsBefore(index) + number,
            approval,
          })}
      />
    {/each}
  {/each}
  {#if text || !failure}
    <div class="selectable" data-testid="reply" data-done={summary !== null && !progress}>
      <Markdown text={last && last.calls.length === 0 ? last.text : ""} />
    </div>
  {/if}
  {#if progress?.is_summarising}
    <Activity label="Summarising older turns…" value={null} />
  {:else if isWaiting && model && model.state !== "loaded"}
    <Activity label="Loading the model…" value={model.load_progress} />
  {:else if isWaiting}
    <Activity label="Processing your message…" value={progress?.prefilled ?? null} />
  {/if}
  {#if problem && isOpen}
    <Remedies
      failure={problem}
      modelName={reply.model}
      {hasEarlierTurns}
      continues={hasBegun}
      onretry={retry}
    />
  {:else if failure}
    <p class="caption selectable">{failure.message}</p>
  {/if}
  {#if !live}
    <footer class="caption">
      {@render children?.()}
      {#if text}<CopyButton {text} label="Copy the reply" testid="copy-reply" />{/if}
      {#if (hasBegun || summary || !latest) && !heading}
        <IconButton
          Icon={RefreshCw}
          size={14}
          label="Regenerate"
          testid={latest ? "regenerate" : "regenerate-earlier"}
          disabled={!chat.model || view.busy}
          onclick={() => view.act({ type: "regenerate", message, remedy: null })}
        />
      {/if}
      {#if summary && summary.finish !== "stop" && !problem && isOpen && hasBegun}
        <button class="button" data-testid="continue" onclick={() => retry(null)}>Continue</button>
      {/if}
      {#if summary}
        <p data-testid="reply-stats">
          <strong>{ENDINGS[summary.finish]}</strong>
          {[!heading && author, summary.prompt_tokens > 0 && formatStats(summary)]
            .filter(Boolean)
            .join(" · ")}
        </p>
      {/if}
    </footer>
  {/if}
</div>

<style>
  .stack {
    align-content: start;
  }
  .reasoning {
    margin-top: 6px;
    padding-left: 12px;
    border-left: 2px solid var(--line);
    white-space: pre-wrap;
  }
  footer {
    display: flex;
    flex-wrap: wrap;
    align-items: center;
    margin-left: -6px;
  }
  footer .button {
    height: 22px;
    margin: 0 6px;
    color: var(--text);
  }
  footer p {
    flex: 1 1 200px;
    margin-left: 6px;
  }
</style>
