<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type ModelInfo } from "../bindings";
  import Bar from "../controls/Bar.svelte";
  import { formatBytes } from "../format";
  import { isOn, STATE_LABELS } from "./status";

  let { model, selected }: { model: ModelInfo; selected: boolean } = $props();
</script>

<li class={{ selected }} data-testid="model-row" data-model={model.id} data-state={model.state}>
  <button
    class="summary stack"
    aria-current={selected}
    onclick={() => (shell.inspectedModel = model.id)}
  >
    <span class="name truncate" title={model.name}>{model.name}</span>
    <span class="inline caption">
      <span class="badge">{model.kind.toUpperCase()}</span>
      <span class="truncate">{formatBytes(model.size_bytes)} · {STATE_LABELS[model.state]}</span>
    </span>
    {#if model.state === "loading"}
      <Bar label="Loading {model.name}" value={model.load_progress} />
    {:else if model.reason}
      <span class="caption danger truncate">{model.reason}</span>
    {/if}
  </button>
  <button
    class="switch"
    role="switch"
    data-testid="model-switch"
    aria-label="Load {model.name}"
    aria-checked={isOn(model)}
    onclick={() => shell.attempt(() => commands.setModelOn(model.id, !isOn(model)))}
  ></button>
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
    width: 32px;
    height: 18px;
    border-radius: 9px;
    background: var(--edge);
    transition: background 0.15s;
  }
  .switch::after {
    position: absolute;
    inset: 2px auto 2px 2px;
    width: 14px;
    border-radius: 50%;
    background: white;
    box-shadow: 0 1px 2px rgb(0 0 0 / 25%);
    content: "";
    transition: transform 0.15s;
  }
  .switch[aria-checked="true"] {
    background: var(--accent);
  }
  .switch[aria-checked="true"]::after {
    transform: translateX(14px);
  }
</style>
