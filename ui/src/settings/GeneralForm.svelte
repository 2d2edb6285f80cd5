<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import Switch from "../controls/Switch.svelte";

  let { overview }: { overview: Overview } = $props();
  let keys = $state<string | null>(null);
  const saved = $derived(
    overview.chat_shortcut.replace("CmdOrCtrl", overview.is_mac ? "Cmd" : "Ctrl"),
  );
</script>

<SaveForm
  testid="save-general"
  edited={keys !== null}
  save={() => commands.setChatShortcut(keys?.trim() ?? saved)}
  revert={() => (keys = null)}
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
        oninput={(event) => (keys = event.currentTarget.value)}
      />
    </Row>
  </Group>
</SaveForm>

<style>
  input {
    width: 148px;
  }
</style>
