<!-- Offers what LM Studio and oMLX have on this machine. It is empty if they have nothing. -->
<script lang="ts">
  import { onMount } from "svelte";
  import { Query } from "../app/query.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Imported, type OtherApps } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import { counted } from "../format";

  const found = new Query<OtherApps>();
  const imported = new Query<Imported>();
  const look = () => found.ask(commands.otherApps);
  onMount(() => void look());

  async function add(path: string) {
    await shell.attempt(() => commands.addFolder(path));
    await look();
  }
</script>

{#if found.value && (found.value.folders.length > 0 || found.value.has_omlx_settings)}
  <Group title="From your other apps">
    {#each found.value.folders as { app, path, models } (path)}
      <Row label="{counted(models, 'model')} in {app}" hint={path}>
        <button
          class="button"
          data-testid="add-neighbour"
          aria-label="Add {path}"
          onclick={() => add(path)}>Add</button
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
          onclick={() => imported.ask(commands.importOmlxSettings)}>Import</button
        >
      </Row>
    {/if}
    {#if imported.value}
      <div class="stack selectable" role="status" data-testid="imported">
        Imported {counted(imported.value.settings, "setting")} of {counted(
          imported.value.models,
          "model",
        )}.
        {#each imported.value.skipped as text, index (index)}<p class="caption">{text}</p>{/each}
      </div>
    {/if}
  </Group>
{/if}

<style>
  div {
    padding: 10px 0;
  }
</style>
