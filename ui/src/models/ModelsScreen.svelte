<script lang="ts">
  import Screen from "../app/Screen.svelte";
  import { findModel } from "../app/backend.svelte";
  import { polled } from "../app/query.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview } from "../bindings";
  import SearchField from "../controls/SearchField.svelte";
  import DownloadStrip from "../discover/DownloadStrip.svelte";
  import FirstRun from "../discover/FirstRun.svelte";
  import AddFolder from "./AddFolder.svelte";
  import MissingModel from "./MissingModel.svelte";
  import ModelDetail from "./ModelDetail.svelte";
  import ModelRow from "./ModelRow.svelte";
  import { FILTERS, matches } from "./filter";
  import { readiest } from "./status";

  let { overview }: { overview: Overview } = $props();
  let search = $state("");
  let filter = $state<keyof typeof FILTERS>("all");
  // The memory estimates are fetched again as soon as any of this changes.
  const estimateInputs = $derived(
    overview.models
      .map((model) => [model.state, model.memory_bytes, model.settings.max_context_window])
      .join(),
  );
  const fits = polled(commands.fits, () => estimateInputs);
  const byName = $derived([...overview.models].sort((a, b) => a.name.localeCompare(b.name)));
  const shown = $derived(
    byName.filter(
      (model) => matches(model, search) && FILTERS[filter].keeps(model, fits.value?.[model.id]),
    ),
  );
  const inspected = $derived(findModel(shell.inspectedModel) ?? readiest(byName) ?? byName[0]);

  // Fix the selection, or another model's loading would replace a form that is being edited.
  $effect(() => {
    if (inspected) shell.inspectedModel = inspected.id;
  });
</script>

<Screen title="Models">
  {#snippet tools()}
    <SearchField label="Search models" testid="model-search" bind:value={search} />
    <select class="field" aria-label="Show" data-testid="model-filter" bind:value={filter}>
      {#each Object.entries(FILTERS) as [value, { label }] (value)}<option {value}>{label}</option
        >{/each}
    </select>
    <AddFolder />
  {/snippet}

  <!-- The first run's page shows the downloads itself. -->
  {#if inspected}<DownloadStrip />{/if}
  <div class="panes">
    {#if inspected}
      <ul aria-label="Models">
        {#each shown as model (model.id)}
          <ModelRow {model} fit={fits.value?.[model.id]} selected={model.id === inspected.id} />
        {:else}
          <li class="stack empty caption">
            No model matches.
            <button class="button" onclick={() => ([search, filter] = ["", "all"])}>Show all</button
            >
          </li>
        {/each}
      </ul>
      {#key inspected.id}
        {#if inspected.state === "missing"}
          <MissingModel model={inspected} />
        {:else}
          <ModelDetail model={inspected} fit={fits.value?.[inspected.id]} {overview} />
        {/if}
      {/key}
    {:else}
      <FirstRun starters={overview.starters} />
    {/if}
  </div>
</Screen>

<style>
  .panes {
    display: flex;
    flex: 1;
    min-height: 0;
  }
  ul {
    flex: none;
    width: clamp(230px, 36%, 340px);
    padding: 8px;
    overflow-y: auto;
    border-right: 1px solid var(--line);
  }
  .empty {
    justify-items: center;
    gap: 10px;
    padding: 32px 0;
  }
</style>
