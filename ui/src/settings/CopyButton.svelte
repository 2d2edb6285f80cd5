<script lang="ts">
  import Check from "@lucide/svelte/icons/check";
  import Copy from "@lucide/svelte/icons/copy";
  import { shell } from "../app/shell.svelte";

  const CONFIRMATION_MS = 1500;
  let { text }: { text: string } = $props();
  let copied = $state(false);

  async function copy() {
    await navigator.clipboard.writeText(text);
    copied = true;
    setTimeout(() => (copied = false), CONFIRMATION_MS);
  }
</script>

<button class="button" aria-live="polite" onclick={() => shell.attempt(copy)}>
  {#if copied}<Check size={14} />Copied{:else}<Copy size={14} />Copy{/if}
</button>

<style>
  button {
    width: 88px;
  }
</style>
