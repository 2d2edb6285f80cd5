<!-- Stands in for a pane until the back end's first answer arrives. -->
<script lang="ts">
  import Bird from "@lucide/svelte/icons/bird";
  import TriangleAlert from "@lucide/svelte/icons/triangle-alert";
  import Bar from "./Bar.svelte";
  import Placeholder from "./Placeholder.svelte";

  type Props = {
    source: { problem: string | null; refresh(): Promise<void> };
    waiting: string;
    failed: string;
  };
  let { source, waiting, failed }: Props = $props();
</script>

{#if source.problem}
  <Placeholder Icon={TriangleAlert} title={failed} text={source.problem}>
    <button class="button" onclick={() => source.refresh()}>Retry</button>
  </Placeholder>
{:else}
  <Placeholder Icon={Bird} title={waiting}><Bar label={waiting} value={null} /></Placeholder>
{/if}
