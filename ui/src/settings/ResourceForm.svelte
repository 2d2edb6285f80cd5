<script lang="ts">
  import { commands, type ResourceSettings, type Tier } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import { parseGigabytes, toGigabytes } from "./gigabytes";

  const SIZES = {
    limit_bytes: { label: "Memory limit", hint: "In GB, for all of Perch", unset: "None" },
    prefix_ram_bytes: { label: "Prompt cache", hint: "In GB of memory", unset: "Automatic" },
    image_ram_bytes: { label: "Image cache", hint: "In GB of memory", unset: "Automatic" },
    disk_bytes: { label: "Disk cache", hint: "In GB; 0 turns it off", unset: "10" },
  };
  type Size = keyof typeof SIZES;

  let { resources }: { resources: ResourceSettings } = $props();
  let edits = $state<Partial<Record<Size, string>> & { tier?: Tier }>({});
  const saved = $derived({ ...resources.memory, ...resources.cache });
  const tier = $derived(edits.tier ?? saved.tier ?? "balanced");

  function size(key: Size): number | null {
    const text = edits[key];
    return text === undefined ? (saved[key] ?? null) : parseGigabytes(SIZES[key].label, text);
  }

  async function save() {
    await commands.saveResourceSettings({
      memory: { tier, limit_bytes: size("limit_bytes") },
      cache: {
        prefix_ram_bytes: size("prefix_ram_bytes"),
        image_ram_bytes: size("image_ram_bytes"),
        disk_bytes: size("disk_bytes"),
        disk_floor_bytes: saved.disk_floor_bytes ?? null,
      },
    });
  }
</script>

<SaveForm
  testid="save-resources"
  edited={Object.keys(edits).length > 0}
  {save}
  revert={() => (edits = {})}
>
  <Group title="Memory and caches" note="A flag on the command line beats these.">
    <Row label="Memory guard" hint="The margin that is kept free" control="tier">
      <select
        class="field"
        id="tier"
        value={tier}
        onchange={(event) => (edits.tier = event.currentTarget.value as Tier)}
      >
        <option value="safe">Safe (20%)</option>
        <option value="balanced">Balanced (8%)</option>
        <option value="aggressive">Aggressive (2%)</option>
      </select>
    </Row>
    {#each Object.keys(SIZES) as Size[] as key (key)}
      <Row label={SIZES[key].label} hint={SIZES[key].hint} control={key}>
        <input
          class="field"
          id={key}
          data-testid="resource-{key}"
          placeholder={SIZES[key].unset}
          value={edits[key] ?? toGigabytes(saved[key])}
          oninput={(event) => (edits[key] = event.currentTarget.value)}
        />
      </Row>
    {/each}
  </Group>
</SaveForm>

<style>
  input,
  select {
    width: 148px;
  }
</style>
