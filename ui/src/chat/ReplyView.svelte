<script lang="ts">
  import RefreshCw from "@lucide/svelte/icons/refresh-cw";
  import { findModel } from "../app/backend.svelte";
  import CopyButton from "../controls/CopyButton.svelte";
  import IconButton from "../controls/IconButton.svelte";
  import { formatStats } from "../format";
  import Markdown from "../markdown/Markdown.svelte";
  import Activity from "./Activity.svelte";
  import ReplyFailure from "./ReplyFailure.svelte";
  import { chat } from "./chat.svelte";
  import type { Reply } from "./conversation.svelte";

  const ENDINGS = { stop: "", length: "Cut off at the length limit.", cancelled: "Stopped." };
  let { reply, latest }: { reply: Reply; latest: boolean } = $props();
  const model = $derived(findModel(reply.modelId));
  const summary = $derived(reply.summary);
  const thinking = $derived(!reply.text && !summary && !reply.failure);
  const author = $derived(
    model ? reply.modelId?.replace(model.id, () => model.name) : reply.modelId,
  );
</script>

<div class="stack">
  {#if reply.reasoning}
    <details class="caption">
      <summary>{thinking ? "Thinking…" : "Reasoning"}</summary>
      <p class="reasoning selectable" data-testid="reasoning">{reply.reasoning.trim()}</p>
    </details>
  {/if}
  {#if reply.text || !reply.failure}
    <div class="selectable" data-testid="reply" data-done={summary !== null}>
      <Markdown text={reply.text} />
    </div>
  {/if}
  {#if reply.failure && latest}
    <ReplyFailure failure={reply.failure} failedModel={model?.id ?? null} />
  {:else if reply.failure}
    <p class="caption selectable">{reply.failure.message}</p>
  {:else if summary}
    <footer class="caption">
      <CopyButton text={reply.text} label="Copy the reply" />
      {#if latest}
        <IconButton
          Icon={RefreshCw}
          size={14}
          label="Regenerate"
          testid="regenerate"
          disabled={!chat.model || !!chat.answering}
          onclick={() => chat.answer((conversation, responder) => conversation.retry(responder))}
        />
      {/if}
      <p class="grow" data-testid="reply-stats">
        <strong>{ENDINGS[summary.finish]}</strong>
        {[author, summary.prompt_tokens > 0 && formatStats(summary)].filter(Boolean).join(" · ")}
      </p>
    </footer>
  {:else if thinking && model && model.state !== "loaded"}
    <Activity label="Loading the model…" value={model.load_progress} />
  {:else if thinking && !reply.reasoning}
    <Activity label="Processing your message…" value={reply.promptProgress} />
  {/if}
</div>

<style>
  .reasoning {
    margin-top: 6px;
    padding-left: 12px;
    border-left: 2px solid var(--line);
    white-space: pre-wrap;
  }
  footer {
    display: flex;
    align-items: center;
    margin-left: -6px;
  }
  footer p {
    margin-left: 4px;
  }
</style>
