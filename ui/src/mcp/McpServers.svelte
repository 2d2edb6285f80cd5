<!-- The MCP servers, in Settings. -->
<script lang="ts">
  import { onMount } from "svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import PasteSheet from "./PasteSheet.svelte";
  import ServerRow from "./ServerRow.svelte";
  import ServerSheet from "./ServerSheet.svelte";
  import { servers } from "./servers";

  let asking = $state<"form" | "paste" | null>(null);
  const onclose = () => (asking = null);
  const isEmpty = $derived(servers.value?.length === 0);

  onMount(() => void servers.refresh());
</script>

<Group
  title="Tools"
  note="Only Perch’s own chats use these tools. Each call waits for your approval, unless you allow that tool."
>
  {#if servers.problem}
    <Row label="The servers cannot be listed" problem={servers.problem}>
      <button class="button" onclick={() => servers.refresh()}>Retry</button>
    </Row>
  {:else if !servers.value}
    <Row label="Loading the servers…" />
  {:else}
    {#each servers.value as server (server.form.name)}
      <ServerRow {server} />
    {/each}
    <Row
      label={isEmpty ? "No MCP servers yet" : "Add another MCP server"}
      hint={isEmpty ? "They give models tools, such as search or your files" : undefined}
    >
      <div class="inline">
        <button class="button" data-testid="mcp-paste" onclick={() => (asking = "paste")}
          >Paste JSON…</button
        >
        <button class="button" data-testid="mcp-add" onclick={() => (asking = "form")}
          >Add Server…</button
        >
      </div>
    </Row>
  {/if}
</Group>

{#if asking === "paste"}
  <PasteSheet {onclose} />
{:else if asking === "form"}
  <ServerSheet {onclose} />
{/if}
