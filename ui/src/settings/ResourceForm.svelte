<script lang="ts">
  import { commands, type Overview, type Tier } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import { Draft } from "../controls/drafts.svelte";
  import PinWarning from "../memory/PinWarning.svelte";
  import { FLAGGED } from "./hints";
  import { parseGigabytes, parseWhole, toGigabytes } from "./numbers";

  const SIZES = {
    limit_bytes: { label: "Memory limit", hint: "In GB, for all of Perch", unset: "None" },
    prefix_ram_bytes: { label: "Prompt cache", hint: "In GB of memory", unset: "Automatic" },
    image_ram_bytes: { label: "Image cache", hint: "In GB of memory", unset: "Automatic" },
    expert_ram_bytes: {
      label: "Expert cache",
      hint: "In GB, for experts that are read from disk",
      unset: "All that is free",
    },
    disk_bytes: { label: "Disk cache", hint: "In GB; 0 turns it off", unset: "10" },
  };
  type Size = keyof typeof SIZES;

  let { overview }: { overview: Overview } = $props();
  const { resources, resource_flags: flags } = $derived(overview);
  const draft = new Draft<Record<Size | "concurrency", string> & { tier: Tier }>({
    section: "Memory and caches",
  });
  const edits = $derived(draft.edits);
  const saved = $derived({ ...resources.memory, ...resources.cache });
  const fixed = $derived({ ...flags.memory, ...flags.cache });
  const concurrency = $derived(
    edits.concurrency ?? String(resources.max_concurrent_requests ?? ""),
  );
  const tier = $derived(edits.tier ?? saved.tier ?? "balanced");

  function size(key: Size): number | null {
    const text = edits[key];
    return text === undefined ? (saved[key] ?? null) : parseGigabytes(SIZES[key].label, text);
  }

  async function save() {
    await commands.saveResourceSettings({
      memory: { tier, limit_bytes: size("limit_bytes") },
      max_concurrent_requests: parseWhole("Requests at once", concurrency, 1, 256),
      cache: {
        prefix_ram_bytes: size("prefix_ram_bytes"),
        image_ram_bytes: size("image_ram_bytes"),
        expert_ram_bytes: size("expert_ram_bytes"),
        disk_bytes: size("disk_bytes"),
        disk_floor_bytes: saved.disk_floor_bytes ?? null,
      },
    });
  }
</script>

<SaveForm
  testid="save-resources"
  edited={draft.isEdited}
  {edits}
  {save}
  revert={() => draft.clear()}
>
  <Group title="Memory and caches">
    <Row
      label="Memory guard"
      hint={fixed.tier ? FLAGGED : "How much memory is left for other apps"}
      control="tier"
    >
      <select
        class="field"
        id="tier"
        value={fixed.tier ?? tier}
        disabled={!!fixed.tier}
        onchange={(event) => draft.set("tier", event.currentTarget.value as Tier)}
      >
        <option value="safe">Safe (20%)</option>
        <option value="balanced">Balanced (8%)</option>
        <option value="aggressive">Aggressive (2%)</option>
      </select>
    </Row>
    {#each Object.keys(SIZES) as Size[] as key (key)}
      <Row
        label={SIZES[key].label}
        hint={fixed[key] == null ? SIZES[key].hint : FLAGGED}
        control={key}
      >
        <input
          class="field"
          id={key}
          data-testid="resource-{key}"
          placeholder={SIZES[key].unset}
          value={edits[key] ?? toGigabytes(fixed[key] ?? saved[key])}
          disabled={fixed[key] != null}
          oninput={(event) => draft.set(key, event.currentTarget.value)}
        />
      </Row>
      {#if key === "limit_bytes" && overview.pin_warning}
        <div class="warning"><PinWarning {overview} /></div>
      {/if}
    {/each}
    <Row
      label="Requests at once"
      hint={flags.max_concurrent_requests ? FLAGGED : "On each model; more wait their turn"}
      control="concurrency"
    >
      <input
        class="field"
        id="concurrency"
        data-testid="resource-concurrency"
        placeholder="8"
        value={flags.max_concurrent_requests ?? concurrency}
        disabled={!!flags.max_concurrent_requests}
        oninput={(event) => draft.set("concurrency", event.currentTarget.value)}
      />
    </Row>
  </Group>
</SaveForm>

<style>
  input,
  select {
    width: 148px;
  }
  .warning {
    padding: 10px 0;
  }
</style>
