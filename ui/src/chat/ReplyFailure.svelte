<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import type { Failure } from "../failure";
  import Banner from "../controls/Banner.svelte";
  import { hasTower } from "../models/status";
  import { chat } from "./chat.svelte";

  let { failure, failedModel }: { failure: Failure; failedModel: string | null } = $props();
  const model = $derived(chat.model);
  // Once the user has picked a model that can see, a plain retry is the remedy.
  const blind = $derived(
    failure.code === "vision_unavailable" && (model?.kind === "llm" || model?.tower_problem),
  );
  const towerBroken = $derived(
    failure.code === "model_load_failed" &&
      model?.id === failedModel &&
      model.kind === "vlm" &&
      model.tower_problem,
  );
</script>

<Banner tone="problem" testid="chat-error" text={failure.message}>
  {#if !model}
    <button class="button" onclick={() => (shell.screen = "discover")}>Get a model</button>
  {:else if blind}
    {#if hasTower(model)}
      <button
        class="button primary"
        data-testid="treat-as-vlm"
        onclick={() => chat.retryAs(model, "vlm")}>Treat as VLM</button
      >
    {/if}
    <button
      class="button"
      data-testid="continue-without-images"
      onclick={() =>
        chat.answer((conversation, responder) => conversation.retryWithoutImages(responder))}
    >
      Continue without images
    </button>
  {:else}
    {#if towerBroken}
      <button
        class="button primary"
        data-testid="treat-as-llm"
        onclick={() => chat.retryAs(model, "llm")}>Treat as LLM</button
      >
    {/if}
    <button
      class="button"
      data-testid="retry"
      onclick={() => chat.answer((conversation, responder) => conversation.retry(responder))}
      >Retry</button
    >
    {#if failure.code === "insufficient_memory" || failure.code === "prefill_memory_exceeded"}
      <button class="button" onclick={() => (shell.screen = "memory")}>Show memory</button>
    {:else if failure.code === "context_length_exceeded"}
      <button class="button" onclick={() => chat.startOver()}>New chat</button>
    {/if}
  {/if}
</Banner>
