<script lang="ts">
  /** `value` runs from 0 to 1, and is null while the amount of work is unknown. */
  let { value, label }: { value: number | null; label: string } = $props();
  const percent = $derived(value === null ? undefined : Math.round(value * 100));
</script>

<div class="track" role="progressbar" aria-label={label} aria-valuenow={percent}>
  <div class={["fill", { unknown: value === null }]} style:width="{percent ?? 30}%"></div>
</div>

<style>
  .track {
    height: 4px;
    overflow: hidden;
    border-radius: 2px;
    background: var(--fill-strong);
  }
  .fill {
    height: 100%;
    border-radius: inherit;
    background: var(--accent);
  }
  .unknown {
    animation: sweep 1.4s ease-in-out infinite;
  }
  @keyframes sweep {
    from {
      transform: translateX(-100%);
    }
    to {
      transform: translateX(340%);
    }
  }
</style>
