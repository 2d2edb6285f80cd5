<!-- Shown while the pinned models leave no memory for any request. -->
<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import { isInMemory } from "../models/status";

  let { overview }: { overview: Overview } = $props();
  const pinned = $derived(
    overview.models.filter((model) => model.settings.is_pinned && isInMemory(model)),
  );
</script>

{#if overview.pin_warning}
  <Banner tone="warning" testid="pin-warning" text={overview.pin_warning}>
    {#each pinned as { id, name, settings } (id)}
      <button
        class="button"
        data-testid="unpin"
        onclick={() =>
          shell.attempt(() => commands.saveModelSettings(id, { ...settings, is_pinned: null }))}
        >Unpin {name}</button
      >
    {/each}
  </Banner>
{/if}
