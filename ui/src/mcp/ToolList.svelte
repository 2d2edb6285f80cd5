<script lang="ts">
  import type { McpTool } from "../bindings";
  import Switch from "../controls/Switch.svelte";

  type Props = { tools: McpTool[]; onallow: (tool: string, allowed: boolean) => void };
  let { tools, onallow }: Props = $props();
</script>

<div class="tools">
  <p class="caption heading">Allow without asking</p>
  <ul>
    {#each tools as { name, summary, is_allowed } (name)}
      <li class="inline" data-testid="mcp-tool">
        <div class="grow">
          <p class="code truncate">{name}</p>
          <p class="caption truncate" title={summary}>{summary}</p>
        </div>
        <Switch
          label="Allow {name} without asking"
          testid="mcp-allow"
          on={is_allowed}
          onchange={(on) => onallow(name, on)}
        />
      </li>
    {/each}
  </ul>
</div>

<style>
  .tools {
    padding-left: 15px;
  }
  /* On the line of the button that opens the list. */
  .heading {
    margin: -22px 0 6px;
    text-align: right;
    pointer-events: none;
  }
  li {
    padding: 5px 0;
    border-top: 1px solid var(--line);
  }
</style>
