<!-- The page of a pinned model whose folder is away. It offers nothing that needs the files. -->
<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type ModelInfo } from "../bindings";
  import Banner from "../controls/Banner.svelte";

  let { model }: { model: ModelInfo } = $props();
</script>

<div class="scroller">
  <div class="column">
    <h2 class="selectable">{model.name}</h2>
    <Banner tone="warning" testid="model-missing" text={model.reason ?? "Its folder is missing."}>
      <button
        class="button"
        data-testid="turn-off-missing"
        onclick={() => shell.attempt(() => commands.setModelOn(model.id, false))}>Turn off</button
      >
    </Banner>
  </div>
</div>

<style>
  h2 {
    padding: 0 12px;
    font-size: 17px;
  }
</style>
