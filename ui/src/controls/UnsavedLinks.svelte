<!-- Leads back to the forms on other screens whose edits are not saved. -->
<script lang="ts">
  import { overview } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { unsavedProfiles, unsavedSections } from "./drafts.svelte";

  const models = $derived(
    shell.screen === "models"
      ? []
      : (overview.value?.models ?? []).filter((model) => unsavedProfiles(model).length > 0),
  );
  const sections = $derived(shell.screen === "settings" ? [] : unsavedSections());
</script>

{#if models.length + sections.length > 0}
  <div class="inline caption" role="status" data-testid="unsaved">
    Unsaved changes:
    {#each models as { id, name } (id)}
      <button class="truncate" onclick={() => shell.showModel(id)}>{name}</button>
    {/each}
    {#if sections.length > 0}
      <button onclick={() => (shell.screen = "settings")}>Settings ({sections.join(", ")})</button>
    {/if}
  </div>
{/if}

<style>
  div {
    flex-wrap: wrap;
    gap: 2px 12px;
    padding: 0 4px;
  }
  button {
    border-radius: 4px;
    color: var(--link);
  }
</style>
