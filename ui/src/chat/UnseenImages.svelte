<!-- The draft has images, and the model is an LLM. -->
<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import type { ModelInfo } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import { formatBytes } from "../format";
  import { hasTower } from "../models/status";
  import VisionButton from "./VisionButton.svelte";
  import type { Draft } from "./draft.svelte";

  let { model, draft }: { model: ModelInfo; draft: Draft } = $props();
  const text = $derived(
    hasTower(model)
      ? `${model.name} is treated as an LLM, so it cannot see images. Its vision tower takes ${formatBytes(model.tower_bytes)}.`
      : `${model.name} cannot see images. ${model.tower_problem ?? model.detection}`,
  );

  async function removeAll() {
    await Promise.all(
      draft.images.filter(({ id }) => id !== null).map((image) => draft.remove(image)),
    );
  }
</script>

<Banner testid="unseen-images" {text}>
  <VisionButton {model} />
  <button class="button" onclick={() => shell.attempt(removeAll)}>Remove the images</button>
</Banner>
