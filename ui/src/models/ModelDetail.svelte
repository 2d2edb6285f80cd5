<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type ModelInfo } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import { formatBytes } from "../format";
  import KindPicker from "./KindPicker.svelte";
  import ModelSettingsForm from "./ModelSettingsForm.svelte";

  let { model }: { model: ModelInfo } = $props();
  const facts = $derived(
    [model.family, model.quantization, `${formatBytes(model.size_bytes)} on disk`].filter(Boolean),
  );
</script>

<div class="scroller">
  <div class="column">
    <header class="selectable">
      <h2>{model.name}</h2>
      <p>{facts.join(" · ")}</p>
      <p class="caption">{model.path}</p>
    </header>
    {#if model.reason}
      <Banner tone="problem" text={model.reason}>
        <button
          class="button"
          onclick={() => shell.attempt(() => commands.setModelOn(model.id, true))}>Retry</button
        >
      </Banner>
    {/if}
    <Group title="Model type">
      <Row label="Treat as" hint={model.detection}><KindPicker {model} /></Row>
      {#if model.tower_problem}
        <Row label="Vision tower" hint={model.tower_problem} value="Unavailable" />
      {:else}
        <Row
          label="Vision tower"
          hint="Reads images. Loaded only for a VLM."
          value={formatBytes(model.tower_bytes)}
        />
      {/if}
      <Row label="Memory as {model.kind.toUpperCase()}" value={formatBytes(model.memory_bytes)} />
    </Group>
    <ModelSettingsForm {model} />
  </div>
</div>

<style>
  header {
    display: grid;
    gap: 2px;
    padding: 0 12px;
  }
  h2 {
    font-size: 17px;
  }
</style>
