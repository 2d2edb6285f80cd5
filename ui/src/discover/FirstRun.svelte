<script lang="ts">
  import Bird from "@lucide/svelte/icons/bird";
  import Download from "@lucide/svelte/icons/download";
  import { shell } from "../app/shell.svelte";
  import type { Starter } from "../bindings";
  import Placeholder from "../controls/Placeholder.svelte";
  import { formatBytes } from "../format";
  import AddFolder from "../models/AddFolder.svelte";
  import DownloadStatus from "./DownloadStatus.svelte";
  import OtherApps from "./OtherApps.svelte";
  import { downloader } from "./download.svelte";
  import { otherApps } from "./otherApps.svelte";

  let { starters }: { starters: Starter[] } = $props();
  const starter = $derived(starters[0]);
  const isStarterBegun = $derived(downloader.halted.some(({ repo }) => repo === starter?.repo));
  $effect(() => {
    otherApps.outlivesFirstRun = true;
  });
</script>

<Placeholder
  Icon={Bird}
  title="Start with a model"
  text="Download this one, or add a folder of your own."
>
  <div class="offers">
    {#if starter}
      <div class="card">
        <div>
          <strong>{starter.name}</strong>
          <p class="caption">{starter.summary}</p>
        </div>
        {#if !downloader.current && !isStarterBegun}
          <button
            class="button primary"
            data-testid="download-starter"
            onclick={() => downloader.start(starter.repo)}
          >
            <Download size={14} />Download ({formatBytes(starter.size_bytes)})
          </button>
        {/if}
        <DownloadStatus />
      </div>
    {/if}
    <OtherApps />
  </div>
  <div class="inline others">
    <button class="button" onclick={() => (shell.screen = "discover")}>More models</button>
    <AddFolder />
  </div>
</Placeholder>

<style>
  .offers {
    display: grid;
    gap: 16px;
    margin-bottom: 16px;
    text-align: left;
  }
  .card {
    display: flex;
    flex-direction: column;
    gap: 12px;
    min-width: 0;
    padding: 16px;
    border: 1px solid var(--line);
    border-radius: 12px;
    background: var(--group);
  }
  .others {
    justify-content: center;
  }
</style>
