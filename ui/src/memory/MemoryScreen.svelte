<script lang="ts">
  import Screen from "../app/Screen.svelte";
  import { memory } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Pending from "../controls/Pending.svelte";
  import Row from "../controls/Row.svelte";
  import { formatBytes } from "../format";
  import { describeLayers } from "../models/room";
  import { isInMemory, STATE_LABELS } from "../models/status";
  import Caches from "./Caches.svelte";
  import Decisions from "./Decisions.svelte";
  import Gauge from "./Gauge.svelte";
  import HistoryChart from "./HistoryChart.svelte";
  import PinWarning from "./PinWarning.svelte";

  let { overview }: { overview: Overview } = $props();
  const reading = $derived(memory.value);
</script>

<Screen title="Memory">
  {#if reading}
    <div class="scroller">
      <div class="column">
        <PinWarning {overview} />
        <Group
          title="Now"
          note="The bar is all {formatBytes(
            reading.system_total_bytes,
          )} of this machine. The line marks the most that Perch may use, which is set by {reading.ceiling_source}."
        >
          <Gauge {reading} models={overview.models} loans={overview.loans} />
        </Group>
        <Group title="History"><HistoryChart /></Group>
        <Group title="Loaded models">
          {#each overview.models.filter(isInMemory) as { id, name, kind, state, memory_bytes } (id)}
            <Row
              label={name}
              hint="{kind.toUpperCase()} · {STATE_LABELS[state]}"
              value={formatBytes(memory_bytes)}
            >
              <button
                class="button"
                aria-label="Unload {name}"
                onclick={() => shell.attempt(() => commands.setModelOn(id, false))}>Unload</button
              >
            </Row>
          {:else}
            <Row
              label="No model is loaded"
              hint="A model loads when you switch it on or write to it."
            >
              <button class="button" onclick={() => (shell.screen = "models")}>Show models</button>
            </Row>
          {/each}
        </Group>
        {#if overview.loans.length > 0}
          <Group title="Lent to other Macs" note="To stop, turn off Lend memory in Settings.">
            {#each overview.loans as loan, index (index)}
              <div data-testid="loan">
                <Row
                  label={loan.model}
                  hint="{describeLayers(loan)}, for {loan.peer}"
                  value={formatBytes(loan.memory_bytes)}
                />
              </div>
            {/each}
          </Group>
        {/if}
        <Caches caches={reading.caches} />
        <Decisions decisions={overview.decisions} />
        <Group title="Details">
          <Row label="MLX active" value={formatBytes(reading.mlx_active_bytes)} />
          <Row label="MLX buffer cache" value={formatBytes(reading.mlx_cache_bytes)} />
          <Row label="MLX peak" value={formatBytes(reading.mlx_peak_bytes)} />
          <Row label="Reserved" value={formatBytes(reading.reserved_bytes)} />
          {#if reading.working_set_bytes !== null}
            <Row
              label="Metal’s recommended working set"
              value={formatBytes(reading.working_set_bytes)}
            />
          {/if}
        </Group>
      </div>
    </div>
  {:else}
    <Pending source={memory} waiting="Measuring…" failed="Could not measure memory" />
  {/if}
</Screen>
