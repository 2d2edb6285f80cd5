<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview, type PeerCheck } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import SaveForm from "../controls/SaveForm.svelte";
  import { Draft } from "../controls/drafts.svelte";
  import { formatBytes } from "../format";
  import { FLAGGED } from "./hints";
  import { lines } from "./lines";

  let { overview }: { overview: Overview } = $props();
  const draft = new Draft<Record<"urls" | "key", string>>({ section: "Other Macs" });
  const edits = $derived(draft.edits);
  const form = $derived({
    urls: overview.peers.urls?.join("\n") ?? "",
    key: overview.peers.key ?? "",
    ...edits,
  });
  const flaggedUrls = $derived(overview.peer_flags.urls?.join("\n"));
  const flaggedKey = $derived(overview.peer_flags.key);
  let checks = $state<PeerCheck[]>([]);
  let isChecking = $state(false);

  async function check() {
    isChecking = true;
    await shell.attempt(async () => (checks = await commands.checkPeers()));
    isChecking = false;
  }

  async function save() {
    await commands.savePeerSettings({ urls: lines(form.urls), key: form.key.trim() || null });
    await check();
  }
</script>

<SaveForm testid="save-peers" edited={draft.isEdited} {edits} {save} revert={() => draft.clear()}>
  <Group
    title="Other Macs"
    note="A model that does not fit here is split over these. Each needs its own copy of the model, this version of Perch, and Lend memory turned on."
  >
    <Row
      label="Peers"
      hint={flaggedUrls ? FLAGGED : "Their API addresses, one a line"}
      control="peer-urls"
    >
      <textarea
        class="field"
        id="peer-urls"
        data-testid="peer-urls"
        rows="2"
        placeholder="http://studio.local:8000"
        disabled={!!flaggedUrls}
        value={flaggedUrls || form.urls}
        oninput={(event) => draft.set("urls", event.currentTarget.value)}
      ></textarea>
    </Row>
    <Row
      label="Peer key"
      hint={flaggedKey ? FLAGGED : "The API key that they all have"}
      control="peer-key"
    >
      <input
        class="field"
        id="peer-key"
        data-testid="peer-key"
        type="password"
        placeholder="None"
        disabled={!!flaggedKey}
        value={flaggedKey ?? form.key}
        oninput={(event) => draft.set("key", event.currentTarget.value)}
      />
    </Row>
    {#each checks as { url, bytes, problem } (url)}
      <div data-testid="peer-check">
        <Row
          label={url}
          problem={problem ?? undefined}
          value={bytes === null ? undefined : `Can lend ${formatBytes(bytes)}`}
        />
      </div>
    {/each}
    {#if flaggedUrls || overview.peers.urls?.length}
      <Row label="Do they answer?">
        <button
          class="button"
          type="button"
          data-testid="check-peers"
          disabled={isChecking || draft.isEdited}
          onclick={check}>{isChecking ? "Checking…" : "Check"}</button
        >
      </Row>
    {/if}
  </Group>
</SaveForm>

<style>
  .field {
    width: 55%;
  }
  textarea {
    resize: none;
  }
</style>
