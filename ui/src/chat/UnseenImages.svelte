<!-- The draft has images, and the model is an LLM. -->
<script lang="ts">
  import { overview } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type ModelInfo } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import { formatBytes } from "../format";
  import { hasTower, readiest } from "../models/status";
  import { chat } from "./chat.svelte";
  import type { Draft } from "./draft.svelte";

  let { model, draft }: { model: ModelInfo; draft: Draft } = $props();
  const other = $derived(
    readiest(overview.value?.models.filter(({ kind }) => kind === "vlm") ?? []),
  );
  const text = $derived(
    hasTower(model)
      ? `${model.name} is treated as an LLM, so it cannot see images. Its vision tower takes ${formatBytes(model.tower_bytes)}.`
      : `${model.name} cannot see images. ${model.tower_problem ?? model.detection}`,
  );

  async function removeAll() {
    await Promise.all(draft.images.map((image) => draft.remove(image)));
  }
</script>

<Banner testid="unseen-images" {text}>
  {#if hasTower(model)}
    <button
      class="button primary"
      data-testid="draft-treat-as-vlm"
      onclick={() => shell.attempt(() => commands.treatAs(model.id, "vlm"))}>Treat as VLM</button
    >
  {:else if other}
    <button class="button primary" onclick={() => chat.change({ model: other.id })}
      >Use {other.name}</button
    >
  {:else}
    <button class="button primary" onclick={() => (shell.screen = "discover")}
      >Get a vision model</button
    >
  {/if}
  <button class="button" onclick={() => shell.attempt(removeAll)}>Remove the images</button>
</Banner>
