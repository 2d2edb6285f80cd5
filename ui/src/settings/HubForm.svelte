<script lang="ts">
  import { commands, type HubOverrides, type HubSettings } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import { Draft } from "../controls/drafts.svelte";
  import { downloader } from "../discover/download.svelte";

  const FIELDS = [
    { key: "endpoint", type: "text", label: "Mirror", hint: "The address to use for the Hub" },
    { key: "token", type: "password", label: "Access token", hint: "For private and gated models" },
    { key: "cache_dir", type: "text", label: "Cache folder", hint: "Where downloads are kept" },
  ] as const;

  let { hub, overrides }: { hub: HubSettings; overrides: HubOverrides } = $props();
  const draft = new Draft<Record<keyof HubSettings, string>>({ section: "Hugging Face Hub" });
  const edits = $derived(draft.edits);

  const text = (key: keyof HubSettings) => edits[key] ?? hub[key] ?? "";

  async function save() {
    const edited = { ...hub };
    for (const { key } of FIELDS) if (key in edits) edited[key] = text(key).trim() || null;
    await commands.saveHubSettings(edited);
    downloader.forgetFailure();
  }
</script>

<SaveForm testid="save-hub" edited={draft.isEdited} {edits} {save} revert={() => draft.clear()}>
  <Group title="Hugging Face Hub">
    {#each FIELDS as { key, type, label, hint } (key)}
      <Row
        {label}
        hint={overrides[key]
          ? `Set by ${overrides[key].by}. Start Perch without that to change it here.`
          : hint}
        control={key}
      >
        <input
          class="field"
          id={key}
          data-testid="hub-{key}"
          {type}
          placeholder={overrides[key] ? "Hidden" : "Default"}
          disabled={!!overrides[key]}
          value={overrides[key] ? (overrides[key].value ?? "") : text(key)}
          oninput={(event) => draft.set(key, event.currentTarget.value)}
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
