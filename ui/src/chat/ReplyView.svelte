<script lang="ts">
  import { findModel } from "../app/backend.svelte";
  import { formatStats } from "../format";
  import Activity from "./Activity.svelte";
  import ReplyFailure from "./ReplyFailure.svelte";
  import type { Reply } from "./conversation.svelte";

  let { reply, latest }: { reply: Reply; latest: boolean } = $props();
  const model = $derived(findModel(reply.modelId));
</script>

<div class="stack">
  {#if reply.reasoning}
    <details class="caption" open={!reply.text}>
      <summary>Reasoning</summary>
      <p class="text selectable" data-testid="reasoning">{reply.reasoning}</p>
    </details>
  {/if}
  {#if reply.text || !reply.failure}
    <p class="text selectable" data-testid="reply" data-done={reply.summary !== null}>
      {reply.text}
    </p>
  {/if}
  {#if reply.failure && latest}
    <ReplyFailure failure={reply.failure} failedModel={reply.modelId} />
  {:else if reply.failure}
    <p class="caption selectable">{reply.failure.message}</p>
  {:else if reply.summary}
    <p class="caption">
      {#if reply.summary.finish === "length"}
        <strong>Cut off at the length limit.</strong>
      {:else if reply.summary.finish === "cancelled"}
        <strong>Stopped.</strong>
      {/if}
      {#if reply.summary.prompt_tokens > 0}{formatStats(reply.summary)}{/if}
    </p>
  {:else if !reply.text && model && model.state !== "loaded"}
    <Activity label="Loading the model…" value={model.load_progress} />
  {:else if !reply.text && !reply.reasoning}
    <Activity label="Reading the prompt…" value={reply.promptProgress} />
  {/if}
</div>

<style>
  .text {
    white-space: pre-wrap;
  }
</style>
