<!-- Opens in the browser. It has no `href`, so the window itself never looks the address up. -->
<script lang="ts">
  import type { Snippet } from "svelte";
  import { shell } from "../app/shell.svelte";
  import { commands } from "../bindings";

  let { address, children }: { address: string; children: Snippet } = $props();
  const open = () => shell.attempt(() => commands.openLink(address));
</script>

<span
  role="link"
  tabindex="0"
  title={address}
  onclick={open}
  onkeydown={(event) => event.key === "Enter" && open()}>{@render children()}</span
>

<style>
  span {
    color: var(--link);
    text-decoration: underline;
    cursor: pointer;
  }
</style>
