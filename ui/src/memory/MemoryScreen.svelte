<script lang="ts">
  import Screen from "../app/Screen.svelte";
  import { memory } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Pending from "../controls/Pending.svelte";
  import Row from "../controls/Row.svelte";
  import { formatBytes } from "../format";
  import { isOn, STATE_LABELS } from "../models/status";
  import Caches from "./Caches.svelte";
  import Decisions from "./Decisions.svelte";
  import Gauge from "./Gauge.svelte";
  import {
    mlxBytes,
    mlxSegments,
    processSegments,
    systemSegments,
    systemUsedBytes,
  } from "./segments";

  let { overview }: { overview: Overview } = $props();
  const reading = $derived(memory.value);
</script>

<Screen title="Memory">
  {#if reading}
    <div class="scroller">
      <div class="column">
        <Group title="Perch">
          <Gauge
            label="In use, against the ceiling"
            used={reading.process_bytes}
            total={reading.ceiling_bytes}
            segments={processSegments(reading)}
          />
          <Row label="Ceiling set by" value={reading.ceiling_source} />
          <Row label="Reserved" value={formatBytes(reading.reserved_bytes)} />
          <Row label="MLX peak" value={formatBytes(reading.mlx_peak_bytes)} />
        </Group>
        <Group title="This computer">
          <Gauge
            label="System memory"
            used={systemUsedBytes(reading)}
            total={reading.system_total_bytes}
            segments={systemSegments(reading)}
          />
          {#if reading.working_set_bytes !== null}
            <Gauge
              label="Metal’s recommended working set"
              used={mlxBytes(reading)}
              total={reading.working_set_bytes}
              segments={mlxSegments(reading)}
            />
          {/if}
        </Group>
        <Group title="Loaded models">
          {#each overview.models.filter(isOn) as { id, name, kind, state, memory_bytes } (id)}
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
        <Caches caches={reading.caches} />
        <Decisions decisions={overview.decisions} />
      </div>
    </div>
  {:else}
    <Pending source={memory} waiting="Measuring…" failed="Could not measure memory" />
  {/if}
</Screen>
