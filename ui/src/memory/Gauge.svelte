<script lang="ts">
  import { formatBytes, formatShare, fraction } from "../format";
  import type { Segment } from "./segments";

  type Props = { label: string; used: number; total: number; segments: Segment[] };
  let { label, used, total, segments }: Props = $props();
  const share = $derived(formatShare(used, total));
</script>

<div class="gauge">
  <div class="inline">
    <span class="grow">{label}</span>
    <strong class={{ danger: used > total }}>{share}</strong>
  </div>
  <div
    class="track"
    role="meter"
    aria-label={label}
    aria-valuenow={Math.round(fraction(used, total) * 100)}
    aria-valuetext={share}
  >
    {#each segments as { label, bytes, tone } (label)}
      <div class={tone} style:width="{fraction(bytes, total) * 100}%"></div>
    {/each}
  </div>
  <ul class="caption">
    {#each segments as { label, bytes, tone } (label)}
      <li class="inline"><span class="swatch {tone}"></span>{label} {formatBytes(bytes)}</li>
    {/each}
  </ul>
</div>

<style>
  .gauge {
    display: grid;
    gap: 8px;
    padding: 12px 0;
  }
  .track {
    display: flex;
    height: 14px;
    overflow: hidden;
    border-radius: 4px;
    background: var(--fill-strong);
  }
  .track div {
    transition: width 0.4s;
  }
  ul {
    display: grid;
    grid-template-columns: repeat(3, 1fr);
  }
  .swatch {
    width: 8px;
    height: 8px;
    border-radius: 50%;
  }
  .strong {
    background: var(--accent);
  }
  .soft {
    background: var(--accent-mid);
  }
  .neutral {
    background: var(--faint);
  }
</style>
