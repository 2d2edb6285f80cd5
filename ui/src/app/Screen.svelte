<!-- The frame of every screen: its title and tools, the banners, then its content. -->
<script lang="ts">
  import type { Snippet } from "svelte";
  import { commands } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import UnsavedLinks from "../controls/UnsavedLinks.svelte";
  import OtherAppsBanner from "../discover/OtherAppsBanner.svelte";
  import { downloader } from "../discover/download.svelte";
  import { otherApps } from "../discover/otherApps.svelte";
  import { overview } from "./backend.svelte";
  import { shell } from "./shell.svelte";

  let { title, tools, children }: { title: string; tools?: Snippet; children: Snippet } = $props();

  $effect(() => shell.dropMendedProblem());
  $effect(() => downloader.dropMendedFailure());
</script>

<header>
  <h1 class="truncate">{title}</h1>
  {@render tools?.()}
</header>
<div class="banners">
  {#if shell.problem}
    <Banner tone="problem" text={shell.problem} ondismiss={() => (shell.problem = null)} />
  {/if}
  {#each overview.value?.notices ?? [] as { id, text } (id)}
    <Banner
      testid="notice"
      {text}
      ondismiss={() => shell.attempt(() => commands.dismissNotice(id))}
    />
  {/each}
  {#if otherApps.outlivesFirstRun && overview.value?.models.length && shell.screen !== "discover"}
    <OtherAppsBanner />
  {/if}
  <UnsavedLinks />
</div>
{@render children()}

<style>
  header {
    display: flex;
    flex: 0 0 52px;
    align-items: center;
    gap: 8px;
    padding: 0 16px 0 20px;
    border-bottom: 1px solid var(--line);
  }
  h1 {
    flex: 1 1 0;
    min-width: 70px;
    padding-right: 8px;
    font-size: 15px;
  }
  .banners {
    display: none;
    flex: none;
    grid-template-columns: minmax(0, 1fr);
    gap: 6px;
    max-height: 30vh;
    padding: 10px 16px;
    overflow-y: auto;
    border-bottom: 1px solid var(--line);
  }
  .banners:has(:global(*)) {
    display: grid;
  }
</style>
