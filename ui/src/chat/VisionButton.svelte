<!-- The shortest way from an LLM to a model that can see. -->
<script lang="ts">
  import { overview } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type ModelInfo } from "../bindings";
  import { hasTower, readiest } from "../models/status";
  import { chat } from "./chat.svelte";

  let { model }: { model: ModelInfo } = $props();
  const other = $derived(
    readiest(overview.value?.models.filter(({ kind }) => kind === "vlm") ?? []),
  );
</script>

{#if hasTower(model)}
  <button
    class="button primary"
    data-testid="draft-treat-as-vlm"
    onclick={() => shell.attempt(() => commands.treatAs(model.id, "vlm"))}>Treat as VLM</button
  >
{:else if other}
  <button class="button primary" onclick={() => chat.change({ model: other.id })}
    >Use {other.name}</button
  >
{:else}
  <button class="button primary" onclick={() => (shell.screen = "discover")}
    >Get a vision model</button
  >
{/if}
