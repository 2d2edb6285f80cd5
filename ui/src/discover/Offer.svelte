<!-- A repository on the Hub. Opened, it says whether it would run here, before any download. -->
<script lang="ts">
  import ChevronDown from "@lucide/svelte/icons/chevron-down";
  import ChevronRight from "@lucide/svelte/icons/chevron-right";
  import { overview } from "../app/backend.svelte";
  import { Query } from "../app/query.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Preview } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import Bar from "../controls/Bar.svelte";
  import { formatBytes } from "../format";
  import { describeRoom } from "../models/room";
  import { downloader } from "./download.svelte";
  import HubRemedies from "./HubRemedies.svelte";

  type Props = { repo: string; hint: string; open: boolean; ontoggle: () => void };
  let { repo, hint, open, ontoggle }: Props = $props();
  const preview = new Query<Preview>();
  const found = $derived(preview.value);
  const obstacle = $derived(found?.unsupported ?? found?.lack_of_space);
  const installed = $derived(
    overview.value?.models.find((model) => model.repo === (found?.repo ?? repo)),
  );
  const isUnfinished = $derived(
    downloader.halted.some((own) => own.isOnDisk && own.repo === found?.repo),
  );
  const downloading = $derived(downloader.current !== null);
  const look = () => preview.ask(() => commands.previewModel(repo));

  $effect(() => {
    // A download changes what is left to fetch.
    void downloading;
    if (open) void look();
  });
</script>

<div>
  <button class="inline summary" data-testid="offer" aria-expanded={open} onclick={ontoggle}>
    <span class="grow lines">
      <span class="truncate">{preview.value?.repo ?? repo}</span>
      <span class="caption truncate">{hint}</span>
    </span>
    {#if installed?.is_damaged}<span class="badge danger-badge">DAMAGED</span
      >{:else if installed}<span class="badge">INSTALLED</span>{/if}
    {#if open}<ChevronDown size={15} color="var(--muted)" />{:else}<ChevronRight
        size={15}
        color="var(--muted)"
      />{/if}
  </button>
  {#if open}
    <div class="stack details" data-testid="preview" aria-busy={preview.waiting}>
      {#if found}
        {#if obstacle}
          <Banner
            tone="problem"
            text={found.unsupported ? `Not supported. ${obstacle}` : obstacle}
          />
        {:else}
          <div class="inline">
            <div class="grow">
              <p>Supported: {found.family}{found.has_vision ? ", with vision" : ""}</p>
              <p class={["caption", { danger: found.room.verdict === "too_large" }]}>
                About {formatBytes(found.memory_bytes)} in memory. {describeRoom(found.room)}
              </p>
              {#if found.room.verdict === "too_large" && found.has_experts}
                <p class="caption">
                  It may still run, more slowly, with its experts read from disk.
                </p>
              {/if}
            </div>
            {#if installed?.is_damaged}
              <button
                class="button primary"
                data-testid="download-again"
                disabled={downloading}
                onclick={() => downloader.repair(installed)}>Download again</button
              >
            {:else if installed && found.bytes_here === found.size_bytes}
              <button class="button" onclick={() => shell.showModel(installed.id)}>Show</button>
            {:else}
              <button
                class="button primary"
                data-testid="download"
                disabled={downloading}
                onclick={() => downloader.start(found.repo)}
              >
                {isUnfinished ? "Resume" : "Download"} ({formatBytes(
                  found.size_bytes - found.bytes_here,
                )})
              </button>
            {/if}
          </div>
        {/if}
      {:else if preview.problem}
        <Banner tone="problem" text={preview.problem}>
          <button class="button" onclick={look}>Retry</button>
          <HubRemedies problem={preview.problem} />
        </Banner>
      {:else}
        <Bar label="Checking {repo}" value={null} />
      {/if}
    </div>
  {/if}
</div>

<style>
  .summary {
    width: 100%;
    padding: 8px 0;
  }
  .danger-badge {
    background: var(--danger-soft);
    color: var(--danger);
  }
  .lines {
    display: grid;
  }
  .details {
    padding: 2px 0 12px;
  }
</style>
