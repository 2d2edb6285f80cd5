<script lang="ts">
  import Screen from "../app/Screen.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Folder, type Overview } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import McpServers from "../mcp/McpServers.svelte";
  import AddFolder from "../models/AddFolder.svelte";
  import GeneralForm from "./GeneralForm.svelte";
  import HubForm from "./HubForm.svelte";
  import PeersForm from "./PeersForm.svelte";
  import Requests from "./Requests.svelte";
  import ResourceForm from "./ResourceForm.svelte";
  import ServerForm from "./ServerForm.svelte";

  const ORIGINS: Record<Folder["origin"], string> = {
    perch: "Perch’s own folder",
    added: "Added by you",
    hub: "Hugging Face cache",
    flag: "Given on the command line",
  };

  let { overview }: { overview: Overview } = $props();
</script>

<Screen title="Settings">
  <div class="scroller">
    <div class="column">
      <GeneralForm {overview} />
      <Group title="Model folders" note="Removing a folder leaves its files on disk.">
        {#each overview.folders as { path, origin }, index (index)}
          <Row label={path} hint={ORIGINS[origin]}>
            {#if origin === "added"}
              <button
                class="button"
                aria-label="Remove {path}"
                onclick={() => shell.attempt(() => commands.removeFolder(path))}>Remove</button
              >
            {/if}
          </Row>
        {/each}
        <Row label="Keep models somewhere else?"><AddFolder /></Row>
      </Group>
      <McpServers />
      <ServerForm {overview} />
      <PeersForm {overview} />
      <ResourceForm {overview} />
      <HubForm hub={overview.hub} overrides={overview.hub_overrides} />
      <Requests />
    </div>
  </div>
</Screen>
