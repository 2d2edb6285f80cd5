<!-- Steps between the versions of a message or of a reply. -->
<script lang="ts">
  import ChevronLeft from "@lucide/svelte/icons/chevron-left";
  import ChevronRight from "@lucide/svelte/icons/chevron-right";
  import IconButton from "../controls/IconButton.svelte";
  import type { View } from "./view.svelte";

  type Props = { view: View; of: "message" | "reply"; ids: number[]; current: number };
  let { view, of, ids, current }: Props = $props();
  const index = $derived(ids.indexOf(current));

  function step(by: number) {
    const id = ids[index + by];
    if (id === undefined) return;
    void view.act({ type: "choose", version: of === "message" ? { message: id } : { reply: id } });
  }
</script>

{#if ids.length > 1}
  <div class="caption" role="group" aria-label="Versions of the {of}">
    <IconButton
      Icon={ChevronLeft}
      size={14}
      label="Previous version"
      testid="previous-{of}"
      disabled={view.busy || index === 0}
      onclick={() => step(-1)}
    />
    <span data-testid="{of}-version">{index + 1} of {ids.length}</span>
    <IconButton
      Icon={ChevronRight}
      size={14}
      label="Next version"
      testid="next-{of}"
      disabled={view.busy || index === ids.length - 1}
      onclick={() => step(1)}
    />
  </div>
{/if}

<style>
  div {
    display: flex;
    flex: none;
    align-items: center;
    font-variant-numeric: tabular-nums;
  }
</style>
