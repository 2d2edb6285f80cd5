<!-- The model's own settings, or those of one of its profiles. -->
<script lang="ts">
  import Plus from "@lucide/svelte/icons/plus";
  import Trash from "@lucide/svelte/icons/trash-2";
  import { untrack } from "svelte";
  import { overview } from "../app/backend.svelte";
  import { commands, type ModelInfo } from "../bindings";
  import CopyButton from "../controls/CopyButton.svelte";
  import Group from "../controls/Group.svelte";
  import IconButton from "../controls/IconButton.svelte";
  import Row from "../controls/Row.svelte";
  import Sheet from "../controls/Sheet.svelte";
  import { Draft, unsavedProfiles } from "../controls/drafts.svelte";
  import ModelSettingsForm from "./ModelSettingsForm.svelte";

  let { model }: { model: ModelInfo } = $props();
  const unsaved = $derived(unsavedProfiles(model));
  // It opens on the form that was left unsaved.
  let chosen = $state(untrack(() => unsaved.at(-1) ?? ""));
  let asking = $state<"add" | "delete" | null>(null);
  let name = $state("");
  const profile = $derived(Object.hasOwn(model.profiles, chosen) ? chosen : "");
  const apiName = $derived(profile ? `${model.id}:${profile}` : model.id);
  const onclose = () => (asking = null);

  async function add() {
    await commands.saveProfile(model.id, name.trim(), null);
    await overview.refresh();
    [chosen, name] = [name.trim(), ""];
  }

  async function remove() {
    const draft = new Draft({ model: model.id, profile });
    await commands.deleteProfile(model.id, profile);
    draft.clear();
  }

  const mark = (name: string) => (unsaved.includes(name) ? " (unsaved)" : "");
</script>

<Group title="Settings">
  <Row label="Profile" hint="Other settings for the same loaded model" control="profile">
    <div class="inline">
      <select
        class="field"
        id="profile"
        data-testid="profile"
        value={profile}
        onchange={(event) => (chosen = event.currentTarget.value)}
      >
        <option value="">The model itself{mark("")}</option>
        {#each Object.keys(model.profiles) as name (name)}<option value={name}
            >{name}{mark(name)}</option
          >{/each}
      </select>
      <IconButton
        Icon={Plus}
        label="Add a profile"
        testid="add-profile"
        onclick={() => (asking = "add")}
      />
      <IconButton
        Icon={Trash}
        label="Delete this profile"
        testid="delete-profile"
        disabled={!profile}
        onclick={() => (asking = "delete")}
      />
    </div>
  </Row>
  <Row label="Name in the API" value={apiName}
    ><CopyButton text={apiName} label="Copy the name" /></Row
  >
</Group>
{#key profile}<ModelSettingsForm {model} {profile} />{/key}

{#if asking === "add"}
  <Sheet
    title="Add a profile"
    text="It is served as {model.id}:{name.trim() || 'name'}, without a second load."
    action="Add"
    onconfirm={add}
    {onclose}
  >
    <input
      class="field"
      aria-label="Name"
      placeholder="creative"
      spellcheck="false"
      autocapitalize="off"
      data-testid="sheet-text"
      bind:value={name}
    />
  </Sheet>
{:else if asking === "delete"}
  <Sheet
    title="Delete the profile “{profile}”?"
    text="Clients that ask for it will get an error."
    action="Delete"
    destructive
    onconfirm={remove}
    {onclose}
  />
{/if}

<style>
  select {
    width: 148px;
  }
</style>
