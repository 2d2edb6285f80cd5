<script lang="ts">
  import { commands, type ModelInfo } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import SettingInput from "./SettingInput.svelte";
  import { applyEdits, fieldText, inheritedByProfile, type Edits, type Problems } from "./edits";
  import { FIELD_GROUPS } from "./fields";

  /** `profile` is empty for the model's own settings. */
  let { model, profile }: { model: ModelInfo; profile: string } = $props();
  const settings = $derived(model.profiles[profile] ?? model.settings);
  const inherited = $derived(profile ? inheritedByProfile(model) : model.inherited);
  const groups = $derived(
    FIELD_GROUPS.map((group) => ({
      ...group,
      fields: group.fields.filter(
        ({ modelOnly, kinds }) => !(profile && modelOnly) && (kinds?.includes(model.kind) ?? true),
      ),
    })).filter(({ fields }) => fields.length > 0),
  );
  let edits = $state<Edits>({});
  let problems = $state<Problems>({});

  async function save() {
    const result = applyEdits(settings, edits);
    problems = result.problems;
    if (Object.keys(problems).length > 0)
      throw new Error("Not saved. Correct the fields marked in red.");
    if (profile) await commands.saveProfile(model.id, profile, result.settings);
    else await commands.saveModelSettings(model.id, result.settings);
  }

  function revert() {
    edits = {};
    problems = {};
  }
</script>

<SaveForm testid="save-settings" edited={Object.keys(edits).length > 0} {save} {revert}>
  {#each groups as { title, note, fields } (title)}
    <Group {title} {note}>
      {#each fields as field (field.key)}
        <Row
          label={field.label}
          hint={field.hint}
          problem={problems[field.key]}
          control={field.key}
        >
          <SettingInput
            {field}
            value={edits[field.key] ?? fieldText(settings[field.key])}
            inherited={inherited[field.key]}
            owner={model.id}
            invalid={field.key in problems}
            onedit={(text) => (edits[field.key] = text)}
          />
        </Row>
      {/each}
    </Group>
  {/each}
</SaveForm>
