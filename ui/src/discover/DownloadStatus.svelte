<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Download } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import Bar from "../controls/Bar.svelte";
  import { formatShare, fraction } from "../format";
  import { downloader } from "./download.svelte";

  const { current, halted } = $derived(downloader);
</script>

{#snippet progress({ repo, done_bytes, total_bytes }: Download)}
  <div class="inline progress" data-testid="download-progress">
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
    <button
      class="button"
      data-testid="cancel-download"
      onclick={() => shell.attempt(commands.cancelDownload)}>Cancel</button
    >
  </div>
{/snippet}

{#if current}
  {@render progress(current)}
{:else if halted}
  <Banner
    tone={halted.problem ? "problem" : "info"}
    testid="download-halted"
    text={halted.problem ??
      `The download of ${halted.repo} was cancelled. What has arrived is kept.`}
    ondismiss={() => (downloader.halted = null)}
  >
    <button
      class="button"
      data-testid="resume-download"
      onclick={() => downloader.start(halted.repo)}>{halted.problem ? "Retry" : "Resume"}</button
    >
    {#if halted.problem}<button class="button" onclick={() => (shell.screen = "settings")}
        >Hub settings</button
      >{/if}
  </Banner>
{/if}

<style>
  .progress {
    gap: 14px;
  }
</style>
