<script lang="ts">
  import type { Decision } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";

  const SHOWN = 10;

  let { decisions }: { decisions: Decision[] } = $props();
</script>

<Group title="What the memory guard did">
  {#each decisions.slice(0, SHOWN) as { time, text }, index (index)}
    <div data-testid="decision">
      <Row label={text} hint={new Date(time * 1000).toLocaleString()} />
    </div>
  {:else}
    <Row label="Nothing so far" hint="It steps in when something does not fit." />
  {/each}
</Group>
