<script lang="ts">
  import type { Snippet } from "svelte";

  let { title, note, children }: { title: string; note?: string; children: Snippet } = $props();
</script>

<section class="stack">
  <h2>{title}</h2>
  <div class="rows">{@render children()}</div>
  {#if note}<p class="caption">{note}</p>{/if}
</section>

<style>
  h2,
  p {
    padding: 0 12px;
  }
  h2 {
    font-size: 13px;
  }
  .rows {
    padding: 0 12px;
    border: 1px solid var(--line);
    border-radius: 10px;
    background: var(--group);
  }
  .rows > :global(* + *) {
    border-top: 1px solid var(--line);
  }
</style>
