<script lang="ts">
  import Bar from "../controls/Bar.svelte";

  let { label, value }: { label: string; value: number | null } = $props();
</script>

<div class="caption" role="status">{label}<Bar {label} {value} /></div>

<style>
  div {
    display: inline-grid;
    gap: 6px;
    width: 180px;
  }
</style>
