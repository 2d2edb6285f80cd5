<script lang="ts">
  import Screen from "../app/Screen.svelte";
  import { findModel } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import type { Overview } from "../bindings";
  import AddFolder from "./AddFolder.svelte";
  import DownloadStatus from "./DownloadStatus.svelte";
  import FirstRun from "./FirstRun.svelte";
  import ModelDetail from "./ModelDetail.svelte";
  import ModelRow from "./ModelRow.svelte";
  import { downloader } from "./download.svelte";
  import { readiest } from "./status";

  let { overview }: { overview: Overview } = $props();
  let repo = $state("");
  const inspected = $derived(findModel(shell.inspectedModel) ?? readiest(overview.models));

  // Pin the default, or another model's loading would replace a form that is being edited.
  $effect(() => {
    if (inspected) shell.inspectedModel = inspected.id;
  });

  async function download(event: SubmitEvent) {
    event.preventDefault();
    await downloader.start(repo.trim());
    if (!downloader.failed) repo = "";
  }
</script>

<Screen title="Models">
  {#snippet tools()}
    <form class="inline" onsubmit={download}>
      <input
        class="field grow"
        aria-label="Hugging Face repository to download"
        placeholder="Hugging Face owner/name"
        spellcheck="false"
        autocapitalize="off"
        readonly={downloader.current !== null}
        bind:value={repo}
      />
      <button class="button" disabled={!repo.trim() || downloader.current !== null}>Download</button
      >
    </form>
    <AddFolder />
  {/snippet}

  {#if inspected && (downloader.current || downloader.failed)}
    <div class="download"><DownloadStatus /></div>
  {/if}
  <div class="panes">
    {#if overview.models.length > 0}
      <ul aria-label="Models">
        {#each overview.models as model (model.id)}
          <ModelRow {model} selected={model.id === inspected?.id} />
        {/each}
      </ul>
    {/if}
    {#if inspected}
      {#key inspected.id}<ModelDetail model={inspected} />{/key}
    {:else}
      <FirstRun starter={overview.starter} />
    {/if}
  </div>
</Screen>

<style>
  form {
    flex: 0 1 340px;
    min-width: 0;
  }
  .download {
    padding: 10px 16px 10px 20px;
    border-bottom: 1px solid var(--line);
  }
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
</style>
