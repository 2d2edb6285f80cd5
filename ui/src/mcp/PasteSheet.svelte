<script lang="ts">
  import { commands } from "../bindings";
  import Sheet from "../controls/Sheet.svelte";

  const EXAMPLE = '{ "mcpServers": { "time": { "command": "uvx", "args": ["mcp-server-time"] } } }';

  let { onclose }: { onclose: () => void } = $props();
  let text = $state("");
</script>

<Sheet
  title="Paste MCP servers"
  text="Paste the JSON from a server’s instructions or from another app. Its commands run at once, with access to your files, so add only servers that you trust."
  action="Add"
  onconfirm={() => commands.addMcpServers({ kind: "paste", text })}
  {onclose}
>
  <!-- Spell checking is off because it also curls the quotes. -->
  <textarea
    class="field code"
    rows="8"
    aria-label="JSON"
    placeholder={EXAMPLE}
    spellcheck="false"
    autocapitalize="off"
    data-testid="sheet-text"
    bind:value={text}
  ></textarea>
</Sheet>

<style>
  textarea {
    resize: none;
  }
</style>
