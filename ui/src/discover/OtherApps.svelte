<!-- Offers what LM Studio and oMLX have on this machine. It is empty if they have nothing. -->
<script lang="ts">
  import { onMount } from "svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import { counted } from "../format";
  import ImportReport from "./ImportReport.svelte";
  import { otherApps } from "./otherApps.svelte";

  const { found, imported } = otherApps;
  onMount(() => void otherApps.look());
</script>

{#if found.value && (found.value.folders.length > 0 || found.value.has_omlx_settings)}
  <Group title="From your other apps">
    {#each found.value.folders as { app, path, models } (path)}
      <Row label="{counted(models, 'model')} in {app}" hint={path}>
        <button
          class="button"
          data-testid="add-neighbour"
          aria-label="Add {path}"
          onclick={() => otherApps.add(path)}>Add</button
        >
      </Row>
    {/each}
    {#if found.value.has_omlx_settings}
      <Row
        label="oMLX’s per-model settings"
        hint="What you have set in Perch stays as it is."
        problem={imported.problem ?? undefined}
      >
        <button
          class="button"
          data-testid="import-omlx"
          disabled={imported.waiting}
          onclick={() => otherApps.importSettings()}>Import</button
        >
      </Row>
    {/if}
    {#if imported.value}
      <div><ImportReport imported={imported.value} /></div>
    {/if}
  </Group>
{/if}

<style>
  div {
    padding: 10px 0;
  }
</style>
