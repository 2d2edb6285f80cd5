<script lang="ts">
  import Screen from "../app/Screen.svelte";
  import { Query } from "../app/query.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type HubHit, type Overview } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import Bar from "../controls/Bar.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SearchField from "../controls/SearchField.svelte";
  import { counted, formatBytes } from "../format";
  import DownloadStrip from "./DownloadStrip.svelte";
  import OtherApps from "./OtherApps.svelte";
  import Offer from "./Offer.svelte";

  let { overview }: { overview: Overview } = $props();
  const hits = new Query<HubHit[]>();
  let text = $state("");
  let onlyMlx = $derived(overview.is_mac);
  /** A repository's id or address. */
  let pasted = $state<string | null>(null);
  let opened = $state<string | null>(null);

  function search(event?: Event) {
    event?.preventDefault();
    const wanted = text.trim();
    opened = pasted = /^\S+\/\S+$/.test(wanted) ? wanted : null;
    hits.clear();
    if (wanted && !pasted) void hits.ask(() => commands.searchHub(wanted, onlyMlx));
  }

  $effect(() => {
    if (text.trim() === "") search();
  });

  const describe = ({ task, downloads, is_gated }: HubHit) =>
    [task, downloads !== null && counted(downloads, "download"), is_gated && "gated"]
      .filter(Boolean)
      .join(" · ");
</script>

{#snippet offer(repo: string, hint: string)}
  <Offer
    {repo}
    {hint}
    open={opened === repo}
    ontoggle={() => (opened = opened === repo ? null : repo)}
  />
{/snippet}

<Screen title="Get Models">
  <DownloadStrip />
  <div class="scroller">
    <div class="column">
      <form class="inline" onsubmit={search}>
        <div class="grow">
          <SearchField
            label="Search Hugging Face, or paste a repo id or address"
            testid="hub-search"
            bind:value={text}
          />
        </div>
        <label class="inline caption"
          ><input type="checkbox" bind:checked={onlyMlx} onchange={search} />MLX only</label
        >
        <button class="button" data-testid="search-hub" disabled={!text.trim()}>Search</button>
      </form>
      {#if pasted}
        <Group title="Repository"
          >{#key pasted}{@render offer(pasted, "On Hugging Face")}{/key}</Group
        >
      {:else if hits.waiting}
        <Bar label="Searching" value={null} />
      {:else if hits.problem}
        <Banner tone="problem" testid="search-problem" text={hits.problem}>
          <button class="button" onclick={search}>Retry</button>
          <button class="button" onclick={() => (shell.screen = "settings")}>Hub settings</button>
        </Banner>
      {:else if hits.value}
        <Group title="Results" note="Open one to see whether it is supported and fits.">
          {#each hits.value as hit, index (index)}
            {@render offer(hit.repo, describe(hit))}
          {:else}
            <Row label="Nothing was found" hint="Try fewer words, or paste a repository’s id." />
          {/each}
        </Group>
      {:else}
        <Group
          title="Suited to this machine"
          note="Open one to see whether it is supported and fits."
        >
          {#each overview.starters as { repo, summary, size_bytes } (repo)}
            {@render offer(repo, `${formatBytes(size_bytes)} · ${summary}`)}
          {/each}
        </Group>
        <OtherApps />
      {/if}
    </div>
  </div>
</Screen>

<style>
  form {
    gap: 12px;
  }
  label {
    gap: 5px;
  }
</style>
