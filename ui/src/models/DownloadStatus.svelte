<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Download } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import Bar from "../controls/Bar.svelte";
  import { formatShare, fraction } from "../format";
  import { downloader } from "./download.svelte";

  const { current, failed } = $derived(downloader);
</script>

{#snippet progress({ repo, done_bytes, total_bytes }: Download)}
  <div class="inline" data-testid="download-progress">
    <div class="stack grow">
      <div class="inline caption">
        <span class="grow truncate">{repo}</span>
        {total_bytes > 0 ? formatShare(done_bytes, total_bytes) : "Connecting…"}
      </div>
      <Bar
        label="Downloading {repo}"
        value={total_bytes > 0 ? fraction(done_bytes, total_bytes) : null}
      />
    </div>
    <button class="button" onclick={() => shell.attempt(commands.cancelDownload)}>Cancel</button>
  </div>
{/snippet}

{#if current}
  {@render progress(current)}
{:else if failed}
  <Banner tone="problem" text={failed.message} ondismiss={() => (downloader.failed = null)}>
    <button class="button" onclick={() => downloader.start(failed.repo)}>Retry</button>
    <button class="button" onclick={() => (shell.screen = "settings")}>Hub settings</button>
  </Banner>
{/if}
