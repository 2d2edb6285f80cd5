<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import { Draft } from "../controls/drafts.svelte";
  import Switch from "../controls/Switch.svelte";

  let { overview }: { overview: Overview } = $props();
  const draft = new Draft<{ keys: string }>({ section: "General" });
  const keys = $derived(draft.edits.keys);
  const saved = $derived(
    overview.chat_shortcut.replace("CmdOrCtrl", overview.is_mac ? "Cmd" : "Ctrl"),
  );
</script>

<SaveForm
  testid="save-general"
  edited={draft.isEdited}
  edits={keys}
  save={() => commands.setChatShortcut(keys?.trim() ?? saved)}
  revert={() => draft.clear()}
>
  <Group title="General">
    <Row label="Launch at login" hint="Perch starts in the menu bar">
      <Switch
        label="Launch at login"
        testid="launch-at-login"
        on={overview.launches_at_login}
        onchange={(on) => shell.attempt(() => commands.setLaunchAtLogin(on))}
      />
    </Row>
    <Row label="Chat shortcut" hint="Opens the chat from any app" control="shortcut">
      <input
        class="field"
        id="shortcut"
        data-testid="shortcut"
        placeholder="None"
        value={keys ?? saved}
        oninput={(event) => draft.set("keys", event.currentTarget.value)}
      />
    </Row>
  </Group>
</SaveForm>

<style>
  input {
    width: 148px;
  }
</style>
