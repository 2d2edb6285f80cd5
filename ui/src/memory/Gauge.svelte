<!-- The machine's memory: Perch from the left, other apps from the right, and a line at the limit. -->
<script lang="ts">
  import type { Loan, MemoryReading, ModelInfo } from "../bindings";
  import { formatBytes, formatShare, fraction } from "../format";
  import { segments } from "./segments";

  type Props = { reading: MemoryReading; models: ModelInfo[]; loans: Loan[] };
  let { reading, models, loans }: Props = $props();
  const parts = $derived(segments(reading, models, loans));
  const share = $derived(formatShare(reading.process_bytes, reading.ceiling_bytes));
  const width = (bytes: number) => `${fraction(bytes, reading.system_total_bytes) * 100}%`;
</script>

<div class="gauge" data-testid="gauge">
  <div class="inline">
    <span class="grow">Used by Perch</span>
    <strong class={{ danger: reading.process_bytes > reading.ceiling_bytes }}>{share}</strong>
  </div>
  <div class="frame">
    <div
      class="track"
      role="meter"
      aria-label="Memory in use"
      aria-valuenow={Math.round(fraction(reading.process_bytes, reading.ceiling_bytes) * 100)}
      aria-valuetext={share}
    >
      {#each parts.filter(({ bytes }) => bytes > 0) as { label, bytes, tone, color }, index (index)}
        <div class={tone} title={label} style:--model={color} style:width={width(bytes)}></div>
      {/each}
    </div>
    <div class="ceiling" style:left={width(reading.ceiling_bytes)}></div>
  </div>
  <ul class="caption">
    {#each parts as { label, bytes, tone, color }, index (index)}
      <li class="inline">
        <span class="swatch {tone}" style:--model={color}></span><span class="grow truncate"
          >{label}</span
        >{formatBytes(bytes)}
      </li>
    {/each}
    <li class="inline">
      <span class="swatch mark"></span><span class="grow truncate">Limit</span>{formatBytes(
        reading.ceiling_bytes,
      )}
    </li>
  </ul>
</div>

<style>
  .gauge {
    display: grid;
    gap: 12px;
    padding: 12px 0;
  }
  .frame {
    position: relative;
  }
  .track {
    display: flex;
    gap: 1px;
    height: 18px;
    overflow: hidden;
    border-radius: 5px;
    background: var(--fill);
  }
  .track .others {
    margin-left: auto;
  }
  .ceiling {
    position: absolute;
    inset-block: -4px;
    width: 2px;
    margin-left: -1px;
    border-radius: 1px;
    background: var(--text);
  }
  ul {
    display: grid;
    grid-template-columns: repeat(2, minmax(0, 1fr));
    gap: 4px 28px;
  }
  .swatch {
    width: 8px;
    height: 8px;
    border-radius: 50%;
  }
  .mark {
    width: 2px;
    height: 10px;
    margin: 0 3px;
    border-radius: 1px;
    background: var(--text);
  }
  .weights {
    background: var(--model);
  }
  .tower {
    background: color-mix(in srgb, var(--model) 50%, white);
  }
  .requests {
    background: #e8930c;
  }
  .caches {
    background: #30b0a4;
  }
  .rest {
    background: var(--muted);
  }
  .others {
    background: var(--edge);
  }
</style>
