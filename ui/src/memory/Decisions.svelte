<script lang="ts">
  import type { Decision } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";

  const SHOWN = 10;

  let { decisions }: { decisions: Decision[] } = $props();
</script>

<Group title="Memory guard activity">
  {#each decisions.slice(0, SHOWN) as { time, text }, index (index)}
    <div data-testid="decision">
      <Row label={text} hint={new Date(time * 1000).toLocaleString()} />
    </div>
  {:else}
    <Row
      label="Nothing so far"
      hint="Models that are unloaded to make room, and requests that do not fit, are listed here."
    />
  {/each}
</Group>
