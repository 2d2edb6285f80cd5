<script lang="ts">
  import Check from "@lucide/svelte/icons/check";
  import Copy from "@lucide/svelte/icons/copy";
  import { shell } from "../app/shell.svelte";
  import { commands } from "../bindings";
  import IconButton from "./IconButton.svelte";

  const CONFIRMATION_MS = 1500;
  let { text, label, testid }: { text: string; label: string; testid?: string } = $props();
  let copied = $state(false);

  async function copy() {
    await commands.copyText(text);
    copied = true;
    setTimeout(() => (copied = false), CONFIRMATION_MS);
  }
</script>

<IconButton
  Icon={copied ? Check : Copy}
  size={14}
  label={copied ? "Copied" : label}
  {testid}
  onclick={() => shell.attempt(copy)}
/>
