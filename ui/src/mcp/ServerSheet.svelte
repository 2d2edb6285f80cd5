<!-- Adds a server, or edits `saved`. -->
<script lang="ts">
  import { untrack } from "svelte";
  import { commands, type McpForm, type McpTarget } from "../bindings";
  import Sheet from "../controls/Sheet.svelte";
  import { parseWhole } from "../settings/numbers";
  import Pairs from "./Pairs.svelte";

  type Target<T> = Extract<McpTarget, { type: T }>;

  let { saved, onclose }: { saved?: McpForm; onclose: () => void } = $props();
  const first = untrack(() => structuredClone(saved));
  let name = $state(first?.name ?? "");
  let timeout = $state(String(first?.timeout ?? ""));
  let type = $state(first?.target.type ?? "stdio");
  const stdio = $state<Target<"stdio">>(
    first?.target.type === "stdio"
      ? first.target
      : { type: "stdio", command_line: "", env: [], cwd: "" },
  );
  const http = $state<Target<"http">>(
    first?.target.type === "http" ? first.target : { type: "http", url: "", headers: [] },
  );

  async function save() {
    const target = type === "stdio" ? stdio : http;
    const form = { name, target, timeout: parseWhole("Timeout", timeout, 1, 3600) };
    if (first) await commands.changeMcpServer(first.name, { kind: "edit", form });
    else await commands.addMcpServers({ kind: "form", form });
  }
</script>

<Sheet
  title={first ? "Edit the MCP server" : "Add an MCP server"}
  text={first
    ? "If you change its command or URL, its tools ask for approval again."
    : "A command can reach your files. Add only servers that you trust."}
  action={first ? "Save" : "Add"}
  onconfirm={save}
  {onclose}
>
  <div class="fields" spellcheck="false" autocapitalize="off">
    <label for="mcp-name">Name</label>
    <input class="field" id="mcp-name" data-testid="mcp-name" bind:value={name} />
    <label for="mcp-type">Type</label>
    <select class="field" id="mcp-type" data-testid="mcp-type" bind:value={type}>
      <option value="stdio">Command (stdio)</option>
      <option value="http">URL (streamable HTTP)</option>
    </select>
    {#if type === "stdio"}
      <label for="mcp-command">Command</label>
      <textarea
        class="field code"
        id="mcp-command"
        rows="2"
        placeholder="uvx mcp-server-time"
        data-testid="mcp-command"
        bind:value={stdio.command_line}
      ></textarea>
      <span>Environment</span>
      <Pairs bind:pairs={stdio.env} noun="Variable" example={{ name: "NAME", value: "Value" }} />
      <label for="mcp-cwd">Run in</label>
      <input class="field" id="mcp-cwd" placeholder="Your home folder" bind:value={stdio.cwd} />
    {:else}
      <label for="mcp-url">URL</label>
      <input
        class="field"
        id="mcp-url"
        placeholder="https://example.com/mcp"
        data-testid="mcp-url"
        bind:value={http.url}
      />
      <span>Headers</span>
      <Pairs
        bind:pairs={http.headers}
        noun="Header"
        example={{ name: "Authorization", value: "Bearer …" }}
      />
    {/if}
    <label for="mcp-timeout">Timeout</label>
    <input
      class="field"
      id="mcp-timeout"
      placeholder="In seconds: 30 to start, 60 for a call"
      data-testid="mcp-timeout"
      bind:value={timeout}
    />
  </div>
</Sheet>

<style>
  /* It scrolls, so that the sheet's buttons stay in a small window. */
  .fields {
    display: grid;
    grid-template-columns: 82px minmax(0, 1fr);
    gap: 8px 10px;
    max-height: calc(82vh - 196px);
    margin: -3px;
    padding: 3px;
    overflow-y: auto;
  }
  label,
  span {
    line-height: 26px;
    text-align: right;
  }
  textarea {
    min-height: 42px;
    resize: none;
  }
</style>
