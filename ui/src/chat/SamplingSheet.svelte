<script lang="ts" module>
  export const SAMPLING_KEYS = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "max_tokens",
  ] as const;
</script>

<script lang="ts">
  import { commands, type ModelInfo, type ModelSettings } from "../bindings";
  import Sheet from "../controls/Sheet.svelte";
  import { applyEdits, fieldText, inheritedByProfile, type Edits } from "../models/edits";
  import { FIELD_GROUPS } from "../models/fields";
  import type { View } from "./view.svelte";

  /** `name` may name a profile. */
  type Props = { view: View; model: ModelInfo; name: string | null; onclose: () => void };
  let { view, model, name, onclose }: Props = $props();
  const all = FIELD_GROUPS.flatMap(({ fields }) => fields);
  const fields = SAMPLING_KEYS.flatMap((key) =>
    all.filter((field) => field.key === key).map((field) => ({ ...field, key })),
  );
  const { options } = $derived(view.chat);
  const profile: ModelSettings | undefined = $derived(
    model.profiles[name?.slice(model.id.length + 1) ?? ""],
  );
  const inherited = $derived(inheritedByProfile(model));
  const edits: Edits = $state({});

  async function save() {
    const { settings, problems } = applyEdits({ ...model.settings, ...options }, edits);
    const wrong = fields.find(({ key }) => problems[key]);
    if (wrong) throw new Error(`${wrong.label}: ${problems[wrong.key]}`);
    const chosen = Object.fromEntries(SAMPLING_KEYS.map((key) => [key, settings[key]]));
    await commands.actOnChat(view.id, { type: "set_options", options: { ...options, ...chosen } });
    await view.refresh();
  }
</script>

<Sheet
  title="Sampling for this chat"
  text="An empty field takes the model’s own setting."
  action="Save"
  onconfirm={save}
  {onclose}
>
  <div class="fields">
    {#each fields as { key, label, unset } (key)}
      <label class="stack caption">
        {label}
        <input
          class="field"
          data-testid="sampling-{key}"
          placeholder={fieldText(profile?.[key] ?? inherited[key]) || unset}
          bind:value={() => edits[key] ?? fieldText(options[key]), (text) => (edits[key] = text)}
        />
      </label>
    {/each}
  </div>
</Sheet>

<style>
  .fields {
    display: grid;
    grid-template-columns: repeat(3, minmax(0, 1fr));
    gap: 10px;
  }
  label {
    gap: 3px;
  }
  input {
    color: var(--text);
  }
</style>
