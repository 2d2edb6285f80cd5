<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { type Fit, type ModelInfo } from "../bindings";
  import Bar from "../controls/Bar.svelte";
  import Switch from "../controls/Switch.svelte";
  import { unsavedProfiles } from "../controls/drafts.svelte";
  import { maySplit, summarizeRoom } from "./room";
  import { describeSize, isOn, STATE_LABELS } from "./status";
  import { switchModel } from "./switching";

  let { model, fit, selected }: { model: ModelInfo; fit?: Fit; selected: boolean } = $props();
  // The kind of a missing model is not known.
  const isMissing = $derived(model.state === "missing");
  const facts = $derived(
    [
      describeSize(model),
      STATE_LABELS[model.state],
      model.state === "unloaded" && fit?.room.verdict === "fits" && "Fits",
    ].filter(Boolean),
  );
  const room = $derived(
    fit && model.state === "unloaded" ? summarizeRoom(fit, maySplit(model)) : null,
  );
</script>

<li class={{ selected }} data-testid="model-row" data-model={model.id} data-state={model.state}>
  <button
    class="summary stack"
    aria-current={selected}
    onclick={() => (shell.inspectedModel = model.id)}
  >
    <span class="inline title">
      <span class="name truncate" title={model.id}>{model.name}</span>
      {#if unsavedProfiles(model).length > 0}<span class="badge">UNSAVED</span>{/if}
    </span>
    <span class="inline caption">
      {#if !isMissing}<span class="badge">{model.kind.toUpperCase()}</span>{/if}
      <span class="truncate">{facts.join(" · ")}</span>
    </span>
    {#if model.state === "loading"}
      <Bar label="Loading {model.name}" value={model.load_progress} />
    {:else if model.reason}
      <span class={["caption truncate", isMissing ? "warning" : "danger"]}>{model.reason}</span>
    {:else if room}
      <span class="caption truncate">{room}</span>
    {/if}
  </button>
  <div class="switch">
    <Switch
      testid="model-switch"
      label="Load {model.name}"
      on={isOn(model)}
      onchange={(on) => switchModel(model.id, on)}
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
    padding: 9px 10px 10px 12px;
    border-radius: inherit;
  }
  .title {
    padding-right: 42px;
  }
  .name {
    font-weight: 500;
  }
  .warning {
    color: var(--warning);
  }
  .switch {
    position: absolute;
    top: 9px;
    right: 10px;
  }
</style>
