<script lang="ts">
  import Bird from "@lucide/svelte/icons/bird";
  import Download from "@lucide/svelte/icons/download";
  import type { Starter } from "../bindings";
  import Placeholder from "../controls/Placeholder.svelte";
  import { formatBytes } from "../format";
  import AddFolder from "./AddFolder.svelte";
  import DownloadStatus from "./DownloadStatus.svelte";
  import { downloader } from "./download.svelte";

  let { starter }: { starter: Starter } = $props();
</script>

<Placeholder
  Icon={Bird}
  title="Start with a model"
  text="Download this one, or add a folder of models that you already have."
>
  <div class="card">
    <div>
      <strong>{starter.name}</strong>
      <p class="caption">{starter.summary}</p>
    </div>
    <DownloadStatus />
    {#if !downloader.current}
      <button
        class="button primary"
        data-testid="download-starter"
        onclick={() => downloader.start(starter.repo)}
      >
        <Download size={14} />Download ({formatBytes(starter.size_bytes)})
      </button>
    {/if}
  </div>
  <AddFolder />
</Placeholder>

<style>
  .card {
    display: flex;
    flex-direction: column;
    gap: 12px;
    margin-bottom: 14px;
    padding: 16px;
    border: 1px solid var(--line);
    border-radius: 12px;
    background: var(--group);
    text-align: left;
  }
</style>
