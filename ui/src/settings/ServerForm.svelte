<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview } from "../bindings";
  import CopyButton from "../controls/CopyButton.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import { Draft } from "../controls/drafts.svelte";
  import Switch from "../controls/Switch.svelte";
  import { lines } from "./lines";
  import { parseWhole } from "./numbers";

  type Text = "port" | "key" | "origins" | "folders";
  let { overview }: { overview: Overview } = $props();
  const draft = new Draft<Record<Text, string> & { lan: boolean; lends: boolean }>({
    section: "API",
  });
  const edits = $derived(draft.edits);
  const form = $derived({
    port: String(overview.server.port),
    lan: overview.server.allows_lan ?? false,
    lends: overview.server.lends_memory ?? false,
    key: overview.server.api_key ?? "",
    origins: overview.server.allowed_origins?.join("\n") ?? "",
    folders: overview.server.image_dirs?.join("\n") ?? "",
    ...edits,
  });
  const field = (key: Text) => ({
    id: `server-${key}`,
    "data-testid": `server-${key}`,
    value: form[key],
    oninput: (event: { currentTarget: { value: string } }) =>
      draft.set(key, event.currentTarget.value),
  });

  async function save() {
    await commands.saveServerSettings({
      port: parseWhole("Port", form.port, 0, 65535) ?? 8000,
      allows_lan: form.lan,
      lends_memory: form.lends,
      api_key: form.key.trim() || null,
      allowed_origins: lines(form.origins),
      image_dirs: lines(form.folders),
    });
  }

  function makeKey() {
    const bytes = [...crypto.getRandomValues(new Uint8Array(20))];
    draft.set("key", `perch-${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`);
  }

  async function pickFolder() {
    const folder = await commands.pickFolder("Allow a Folder of Images");
    if (folder) draft.set("folders", [...lines(form.folders), folder].join("\n"));
  }
</script>

<SaveForm testid="save-server" edited={draft.isEdited} {edits} {save} revert={() => draft.clear()}>
  <Group title="API">
    <Row
      label="Address"
      hint="Other apps reach your models here"
      value={overview.api_address ?? "The API is off"}
    >
      {#if overview.api_address}<CopyButton
          text={overview.api_address}
          label="Copy the address"
        />{/if}
    </Row>
    <Row label="Port" control="server-port"
      ><input class="field port" placeholder="8000" {...field("port")} /></Row
    >
    <Row label="LAN access" hint="Other machines may call it, with the key">
      <Switch
        label="LAN access"
        testid="server-lan"
        on={form.lan}
        onchange={(on) => draft.set("lan", on)}
      />
    </Row>
    <Row
      label="Lend memory"
      hint="Other Macs may run part of a model here, with the key and LAN access"
    >
      <Switch
        label="Lend memory"
        testid="server-lends"
        on={form.lends}
        onchange={(on) => draft.set("lends", on)}
      />
    </Row>
    <Row label="API key" hint="Asked of every client" control="server-key">
      <div class="inline wide">
        <input class="field grow" type="password" placeholder="None" {...field("key")} />
        {#if form.key}<CopyButton text={form.key} label="Copy the key" />{/if}
        <button class="button" type="button" onclick={makeKey}>Generate</button>
      </div>
    </Row>
    <Row
      label="Allowed origins"
      hint="Web pages that may call it, one a line"
      control="server-origins"
    >
      <textarea class="field wide" rows="2" placeholder="https://example.com" {...field("origins")}
      ></textarea>
    </Row>
    <Row
      label="Image folders"
      hint="Where requests may name files, one a line"
      control="server-folders"
    >
      <div class="inline wide">
        <textarea class="field grow" rows="2" placeholder="None" {...field("folders")}></textarea>
        <button class="button" type="button" onclick={() => shell.attempt(pickFolder)}
          >Choose…</button
        >
      </div>
    </Row>
  </Group>
</SaveForm>

<style>
  .port {
    width: 148px;
  }
  .wide {
    width: 55%;
  }
  textarea {
    resize: none;
  }
</style>
