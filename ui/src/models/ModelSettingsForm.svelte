<script lang="ts">
  import { commands, type ModelInfo } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import SettingInput from "./SettingInput.svelte";
  import { applyEdits, fieldText, type Edits, type Problems } from "./edits";
  import { FIELD_GROUPS } from "./fields";

  let { model }: { model: ModelInfo } = $props();
  let edits = $state<Edits>({});
  let problems = $state<Problems>({});

  async function save() {
    const result = applyEdits(model.settings, edits);
    problems = result.problems;
    if (Object.keys(problems).length > 0)
      throw new Error("Not saved. Correct the fields marked in red.");
    await commands.saveModelSettings(model.id, result.settings);
  }

  function revert() {
    edits = {};
    problems = {};
  }
</script>

<SaveForm testid="save-settings" edited={Object.keys(edits).length > 0} {save} {revert}>
  {#each FIELD_GROUPS as { title, note, fields } (title)}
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
            value={edits[field.key] ?? fieldText(model.settings[field.key])}
            inherited={model.inherited[field.key]}
            invalid={field.key in problems}
            onedit={(text) => (edits[field.key] = text)}
          />
        </Row>
      {/each}
    </Group>
  {/each}
</SaveForm>
