<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Fit, type ModelInfo } from "../bindings";
  import Bar from "../controls/Bar.svelte";
  import Switch from "../controls/Switch.svelte";
  import { formatBytes } from "../format";
  import { ROOM_LABELS } from "./room";
  import { isOn, STATE_LABELS } from "./status";

  let { model, fit, selected }: { model: ModelInfo; fit?: Fit; selected: boolean } = $props();
  const facts = $derived([
    formatBytes(model.memory_bytes || model.size_bytes),
    STATE_LABELS[model.state],
    ...(fit && model.state === "unloaded" ? [ROOM_LABELS[fit.room.verdict]] : []),
  ]);
</script>

<li class={{ selected }} data-testid="model-row" data-model={model.id} data-state={model.state}>
  <button
    class="summary stack"
    aria-current={selected}
    onclick={() => (shell.inspectedModel = model.id)}
  >
    <span class="name truncate" title={model.id}>{model.name}</span>
    <span class="inline caption">
      <span class="badge">{model.kind.toUpperCase()}</span>
      <span class="truncate">{facts.join(" · ")}</span>
    </span>
    {#if model.state === "loading"}
      <Bar label="Loading {model.name}" value={model.load_progress} />
    {:else if model.reason}
      <span class="caption danger truncate">{model.reason}</span>
    {/if}
  </button>
  <div class="switch">
    <Switch
      testid="model-switch"
      label="Load {model.name}"
      on={isOn(model)}
      onchange={(on) => shell.attempt(() => commands.setModelOn(model.id, on))}
    />
  </div>
</li>

<style>
  li {
    position: relative;
    border-radius: 8px;
  }
  .selected {
    background: var(--accent-soft);
  }
  .summary {
    gap: 4px;
    width: 100%;
    padding: 9px 52px 10px 12px;
    border-radius: inherit;
  }
  .name {
    font-weight: 500;
  }
  .switch {
    position: absolute;
    top: 19px;
    right: 10px;
  }
</style>
