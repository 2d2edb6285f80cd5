<!-- Picks a model, or one of its profiles. -->
<script lang="ts">
  import type { ModelInfo } from "../bindings";

  type Props = { models: ModelInfo[]; value: string | null; testid: string; disabled?: boolean };
  let { models, value = $bindable(), testid, disabled = false }: Props = $props();
  const label = (model: ModelInfo) =>
    models.some(({ id, name }) => name === model.name && id !== model.id) ? model.id : model.name;
</script>

<select class="field" aria-label="Model" data-testid={testid} {disabled} bind:value>
  {#each models as model (model.id)}
    <option value={model.id}>{label(model)}</option>
    {#each Object.keys(model.profiles) as profile (profile)}
      <option value="{model.id}:{profile}">{label(model)}:{profile}</option>
    {/each}
  {/each}
</select>

<style>
  select {
    flex: 0 1 230px;
    min-width: 130px;
  }
</style>
