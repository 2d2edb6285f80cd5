<script lang="ts">
  import { untrack } from "svelte";
  import { commands, type ModelInfo } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import { Draft } from "../controls/drafts.svelte";
  import { toFailure } from "../failure";
  import SettingInput from "./SettingInput.svelte";
  import { applyEdits, fieldText, inheritedByProfile, withLabels, type Problems } from "./edits";
  import { FIELD_GROUPS, type FieldKey } from "./fields";

  /** `profile` is empty for the model's own settings. */
  let { model, profile }: { model: ModelInfo; profile: string } = $props();
  const settings = $derived(model.profiles[profile] ?? model.settings);
  const inherited = $derived(profile ? inheritedByProfile(model) : model.inherited);
  // Its parent makes a new form for each model and profile.
  const draft = untrack(() => new Draft<Record<FieldKey, string>>({ model: model.id, profile }));
  const edits = $derived(draft.edits);
  // A field that has no effect is still shown if it holds something, so that it can be emptied.
  const groups = $derived(
    FIELD_GROUPS.map((group) => ({
      ...group,
      fields: group.fields.filter(
        ({ key, modelOnly, suits }) =>
          !(profile && modelOnly) &&
          ((suits?.(model) ?? true) || settings[key] !== null || key in edits),
      ),
    })).filter(({ fields }) => fields.length > 0),
  );
  let problems = $state<Problems>({});

  async function save() {
    const result = applyEdits(settings, edits, model.inherited.max_context_window);
    problems = result.problems;
    if (Object.keys(problems).length > 0)
      throw new Error("Not saved. Correct the fields marked in red.");
    try {
      if (profile) await commands.saveProfile(model.id, profile, result.settings);
      else await commands.saveModelSettings(model.id, result.settings);
    } catch (thrown) {
      throw new Error(withLabels(toFailure(thrown).message), { cause: thrown });
    }
  }

  function edit(key: FieldKey, text: string) {
    draft.set(key, text);
    problems[key] = undefined;
  }

  function revert() {
    draft.clear();
    problems = {};
  }
</script>

<SaveForm testid="save-settings" edited={draft.isEdited} {edits} {save} {revert}>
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
            invalid={problems[field.key] !== undefined}
            onedit={(text) => edit(field.key, text)}
          />
        </Row>
      {/each}
    </Group>
  {/each}
</SaveForm>
