<script lang="ts">
  import ChevronRight from "@lucide/svelte/icons/chevron-right";
  import Pencil from "@lucide/svelte/icons/pencil";
  import RotateCw from "@lucide/svelte/icons/rotate-cw";
  import Trash from "@lucide/svelte/icons/trash-2";
  import { shell } from "../app/shell.svelte";
  import { commands, type McpChange, type McpServer, type McpTool } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import Bar from "../controls/Bar.svelte";
  import IconButton from "../controls/IconButton.svelte";
  import Sheet from "../controls/Sheet.svelte";
  import Switch from "../controls/Switch.svelte";
  import ServerSheet from "./ServerSheet.svelte";
  import ToolList from "./ToolList.svelte";

  const LABELS = { off: "Off", starting: "Starting…", ready: "Ready", failed: "Failed" };

  let { server }: { server: McpServer } = $props();
  const { form, state: status } = $derived(server);
  const { name, target } = $derived(form);
  // A query may hold a key.
  const source = $derived(target.type === "stdio" ? target.command_line : target.url.split("?")[0]);
  let asking = $state<"edit" | "remove" | null>(null);
  let showsTools = $state(false);

  const onclose = () => (asking = null);
  const change = (change: McpChange) => shell.attempt(() => commands.changeMcpServer(name, change));
  const restart = () => change({ kind: "restart" });

  function countTools(tools: McpTool[]): string {
    const all = tools.length === 1 ? "1 tool" : `${tools.length} tools`;
    const allowed = tools.filter((tool) => tool.is_allowed).length;
    return allowed > 0 ? `${all}, ${allowed} allowed` : all;
  }
</script>

<div class="server stack" data-testid="mcp-server" data-name={name} data-state={status.kind}>
  <div class="inline">
    <div class="grow">
      <div class="inline">
        <span class="truncate">{name}</span>
        <span class="badge {status.kind}" role="status">{LABELS[status.kind]}</span>
      </div>
      <p class="caption truncate">{source}</p>
    </div>
    <div class="actions">
      {#if status.kind !== "off"}
        <IconButton Icon={RotateCw} size={14} label="Restart {name}" onclick={restart} />
      {/if}
      <IconButton
        Icon={Pencil}
        size={14}
        label="Edit {name}"
        testid="mcp-edit"
        onclick={() => (asking = "edit")}
      />
      <IconButton
        Icon={Trash}
        size={14}
        label="Remove {name}"
        testid="mcp-remove"
        onclick={() => (asking = "remove")}
      />
    </div>
    <Switch
      label="Use {name}"
      testid="mcp-switch"
      on={status.kind !== "off"}
      onchange={(on) => change({ kind: "switch", on })}
    />
  </div>

  {#if status.kind === "starting"}
    <Bar label="Starting {name}" value={null} />
  {:else if status.kind === "failed"}
    <Banner tone="problem" text={status.message}>
      {#if status.stderr}<pre class="code selectable">{status.stderr}</pre>{/if}
      <button class="button" data-testid="mcp-restart" onclick={restart}>Restart</button>
      <button class="button" onclick={() => (asking = "edit")}>Edit…</button>
    </Banner>
  {:else if status.kind === "ready"}
    {#if status.tools.length === 0}
      <p class="caption">This server has no tools.</p>
    {:else}
      <button
        class="disclosure caption"
        aria-expanded={showsTools}
        data-testid="mcp-tools"
        onclick={() => (showsTools = !showsTools)}
      >
        <ChevronRight size={12} />
        {countTools(status.tools)}
      </button>
      {#if showsTools}
        <ToolList
          tools={status.tools}
          onallow={(tool, allowed) => change({ kind: "allow", tool, allowed })}
        />
      {/if}
    {/if}
    {#each status.left_out as note, index (index)}
      <p class="caption danger selectable">{note}</p>
    {/each}
  {/if}

  {#if asking === "edit"}
    <ServerSheet saved={form} {onclose} />
  {:else if asking === "remove"}
    <Sheet
      title="Remove “{name}”?"
      text="The server is stopped, and Perch forgets its settings and its allowed tools."
      action="Remove"
      destructive
      onconfirm={() => commands.changeMcpServer(name, { kind: "remove" })}
      {onclose}
    />
  {/if}
</div>

<style>
  .server {
    padding: 8px 0;
  }
  .actions {
    display: flex;
  }
  .ready {
    background: var(--accent-soft);
    color: var(--link);
  }
  .failed {
    background: var(--danger-soft);
    color: var(--danger);
  }
  pre {
    width: 100%;
    color: var(--muted);
    font-size: 11px;
    line-height: 15px;
    white-space: pre-wrap;
  }
  .disclosure {
    display: flex;
    align-items: center;
    justify-self: start;
    gap: 3px;
    border-radius: 4px;
  }
  .disclosure[aria-expanded="true"] :global(svg) {
    transform: rotate(90deg);
  }
</style>
