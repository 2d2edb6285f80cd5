<script lang="ts">
  import { polled } from "../app/query.svelte";
  import { commands, type Sample } from "../bindings";
  import { formatBytes } from "../format";

  const SECONDS = 600;
  const HEIGHT = 100;
  const history = polled(commands.memoryHistory);
  const samples = $derived(history.value ?? []);
  const peak = $derived(Math.max(0, ...samples.map((sample) => sample.process_bytes)));
  const top = $derived(1.05 * Math.max(1, peak, ...samples.map((sample) => sample.ceiling_bytes)));
  const x = ({ time }: Sample) => SECONDS - ((samples.at(-1)?.time ?? 0) - time);
  const line = (bytes: (sample: Sample) => number) =>
    samples
      .map((sample) => `${x(sample)},${(HEIGHT * (1 - bytes(sample) / top)).toFixed(1)}`)
      .join(" ");
  const used = $derived(line((sample) => sample.process_bytes));
</script>

<div class="stack chart" data-testid="memory-history">
  <svg
    viewBox="0 0 {SECONDS} {HEIGHT}"
    preserveAspectRatio="none"
    role="img"
    aria-label="Memory over the last ten minutes, at most {formatBytes(peak)}"
  >
    {#if samples[0]}
      <polygon points="{x(samples[0])},{HEIGHT} {used} {SECONDS},{HEIGHT}" />
      <polyline points={used} />
      <polyline class="ceiling" points={line((sample) => sample.ceiling_bytes)} />
    {/if}
  </svg>
  <div class="inline caption">
    <span>10 minutes ago</span>
    <span>{history.problem ?? `Peak ${formatBytes(peak)}; the dashed line is the limit`}</span>
    <span>Now</span>
  </div>
</div>

<style>
  .chart {
    padding: 12px 0 10px;
  }
  svg {
    width: 100%;
    height: 96px;
    border-bottom: 1px solid var(--edge);
  }
  polygon {
    fill: var(--accent-soft);
  }
  polyline {
    fill: none;
    stroke: var(--accent);
    stroke-width: 1.5;
    vector-effect: non-scaling-stroke;
  }
  .ceiling {
    stroke: var(--muted);
    stroke-dasharray: 4 3;
    stroke-width: 1;
  }
  .caption {
    justify-content: space-between;
  }
</style>
