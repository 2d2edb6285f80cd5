<!-- What the first run offered from other apps and is still to be had, once that page has gone. -->
<script lang="ts">
  import Banner from "../controls/Banner.svelte";
  import { counted } from "../format";
  import ImportReport from "./ImportReport.svelte";
  import { otherApps } from "./otherApps.svelte";

  const { found, imported } = otherApps;
  const folders = $derived(found.value?.folders ?? []);
  const hasSettings = $derived(found.value?.has_omlx_settings ?? false);
  const offersImport = $derived(hasSettings && !imported.value?.models);
  // The folder may have been added by hand.
  $effect(() => void otherApps.look());
</script>

{#if hasSettings || folders.length > 0}
  <Banner
    testid="other-apps"
    text={offersImport
      ? "oMLX has settings for its models. Importing them keeps what you have set in Perch."
      : "From your other apps"}
    ondismiss={() => (otherApps.outlivesFirstRun = false)}
  >
    {#if offersImport}
      <button
        class="button"
        data-testid="import-omlx"
        disabled={imported.waiting}
        onclick={() => otherApps.importSettings()}>Import</button
      >
    {/if}
    {#each folders as { app, path, models } (path)}
      <button
        class="button"
        data-testid="add-neighbour"
        title={path}
        onclick={() => otherApps.add(path)}>Add {counted(models, "model")} from {app}</button
      >
    {/each}
    {#if imported.problem}<p class="caption danger selectable">{imported.problem}</p>{/if}
    {#if imported.value}<div><ImportReport imported={imported.value} /></div>{/if}
  </Banner>
{/if}

<style>
  div,
  p {
    width: 100%;
  }
</style>
