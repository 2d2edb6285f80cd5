<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import type { Failure } from "../failure";
  import Banner from "../controls/Banner.svelte";
  import { chat } from "./chat.svelte";

  let { failure, failedModel }: { failure: Failure; failedModel: string | null } = $props();
  const { conversation } = chat;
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
    <button class="button" onclick={() => (shell.screen = "models")}>Get a model</button>
  {:else if blind}
    {#if model.tower_problem === null}
      <button
        class="button primary"
        data-testid="treat-as-vlm"
        onclick={() => chat.retryAs(model, "vlm")}>Treat as VLM</button
      >
    {/if}
    <button
      class="button"
      data-testid="continue-without-images"
      onclick={() => conversation.retryWithoutImages(model)}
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
    <button class="button" data-testid="retry" onclick={() => conversation.retry(model)}
      >Retry</button
    >
  {/if}
</Banner>
