<script lang="ts">
  import { commands, type HubSettings } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";

  const FIELDS = [
    { key: "endpoint", type: "text", label: "Mirror", hint: "The address to use for the Hub" },
    { key: "token", type: "password", label: "Access token", hint: "For private and gated models" },
    { key: "cache_dir", type: "text", label: "Cache folder", hint: "Where downloads are kept" },
  ] as const;

  let { hub }: { hub: HubSettings } = $props();
  let edits = $state<Partial<Record<keyof HubSettings, string>>>({});

  const text = (key: keyof HubSettings) => edits[key] ?? hub[key] ?? "";

  function save() {
    const edited = { ...hub };
    for (const { key } of FIELDS) edited[key] = text(key).trim() || null;
    return commands.saveHubSettings(edited);
  }
</script>

<SaveForm
  testid="save-hub"
  edited={Object.keys(edits).length > 0}
  {save}
  revert={() => (edits = {})}
>
  <Group title="Hugging Face Hub">
    {#each FIELDS as { key, type, label, hint } (key)}
      <Row {label} {hint} control={key}>
        <input
          class="field"
          id={key}
          data-testid="hub-{key}"
          {type}
          placeholder="Default"
          value={text(key)}
          oninput={(event) => (edits[key] = event.currentTarget.value)}
        />
      </Row>
    {/each}
  </Group>
</SaveForm>

<style>
  input {
    width: 55%;
  }
</style>
