<script lang="ts">
  import type { ModelSettings } from "../bindings";
  import { fieldText } from "./edits";
  import type { Field, FieldKey } from "./fields";

  type Props = {
    field: Field;
    value: string;
    inherited: ModelSettings[FieldKey];
    invalid: boolean;
    onedit: (text: string) => void;
  };
  let { field, value, inherited, invalid, onedit }: Props = $props();

  const placeholder = $derived(fieldText(inherited) || field.unset);
  const inheritedFlag = $derived(inherited === null ? "" : inherited ? " (on)" : " (off)");
  const shared = $derived({
    id: field.key,
    "data-testid": `setting-${field.key}`,
    "aria-invalid": invalid,
  });
  const edit = (event: { currentTarget: { value: string } }) => onedit(event.currentTarget.value);
</script>

{#if field.type === "flag"}
  <select class="field" {...shared} {value} onchange={edit}>
    <option value="">{field.unset}{inheritedFlag}</option>
    <option value="true">On</option>
    <option value="false">Off</option>
  </select>
{:else if field.type === "json"}
  <textarea class="field code" rows="3" {...shared} {value} {placeholder} oninput={edit}></textarea>
{:else}
  <input class="field" {...shared} {value} {placeholder} oninput={edit} />
{/if}

<style>
  input,
  select {
    width: min(148px, 45%);
  }
  textarea {
    width: 100%;
    resize: vertical;
  }
</style>
