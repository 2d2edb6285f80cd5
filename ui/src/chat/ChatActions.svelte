<!-- What can be done to the conversation as a whole. -->
<script lang="ts">
  import Pencil from "@lucide/svelte/icons/pencil";
  import ScrollText from "@lucide/svelte/icons/scroll-text";
  import Share from "@lucide/svelte/icons/share";
  import SquarePen from "@lucide/svelte/icons/square-pen";
  import Trash from "@lucide/svelte/icons/trash-2";
  import { commands, type Action, type ExportFormat } from "../bindings";
  import IconButton from "../controls/IconButton.svelte";
  import Sheet from "../controls/Sheet.svelte";
  import { chat } from "./chat.svelte";
  import type { View } from "./view.svelte";

  type Question = "system" | "rename" | "export" | "delete";
  let { view }: { view: View } = $props();
  const { id, title, system_prompt } = $derived(view.chat);
  const isBlank = $derived(title === "");
  let asking = $state<Question | null>(null);
  let text = $state("");
  let format = $state<ExportFormat>("markdown");

  function ask(question: Question, current = "") {
    [asking, text] = [question, current];
  }
  const onclose = () => (asking = null);

  /** The sheet shows a failure itself. */
  async function act(action: Action) {
    await commands.actOnChat(id, action);
    await view.refresh();
  }
</script>

<div>
  <IconButton
    Icon={ScrollText}
    label="System prompt"
    testid="system-prompt"
    onclick={() => ask("system", system_prompt)}
  />
  <IconButton
    Icon={Pencil}
    label="Rename chat"
    testid="rename-chat"
    disabled={isBlank}
    onclick={() => ask("rename", title)}
  />
  <IconButton
    Icon={Share}
    label="Export chat"
    testid="export-chat"
    disabled={isBlank}
    onclick={() => ask("export")}
  />
  <IconButton
    Icon={Trash}
    label="Delete chat"
    testid="delete-chat"
    disabled={isBlank}
    onclick={() => ask("delete")}
  />
  <IconButton
    Icon={SquarePen}
    label="New chat"
    testid="new-chat"
    disabled={isBlank}
    onclick={() => chat.startOver()}
  />
</div>

{#if asking === "system"}
  <Sheet
    title="System prompt"
    text="The model reads this before every message of this chat."
    action="Save"
    onconfirm={() => act({ type: "set_system_prompt", text: text.trim() })}
    {onclose}
  >
    <textarea
      class="field"
      rows="7"
      aria-label="System prompt"
      data-testid="sheet-text"
      bind:value={text}
    ></textarea>
  </Sheet>
{:else if asking === "rename"}
  <Sheet
    title="Rename this chat"
    action="Rename"
    onconfirm={() => act({ type: "rename", title: text })}
    {onclose}
  >
    <input
      class="field"
      aria-label="Name"
      data-testid="sheet-text"
      bind:value={text}
      onfocus={(event) => event.currentTarget.select()}
    />
  </Sheet>
{:else if asking === "export"}
  <Sheet
    title="Export this chat"
    action="Export…"
    onconfirm={() => commands.exportChat(id, format)}
    {onclose}
  >
    <select class="field" aria-label="Format" data-testid="export-format" bind:value={format}>
      <option value="markdown">Markdown, for reading</option>
      <option value="json">JSON, with the images in full</option>
    </select>
  </Sheet>
{:else if asking === "delete"}
  <Sheet
    title="Delete “{title}”?"
    text="Its messages, images and files cannot be brought back."
    action="Delete"
    destructive
    onconfirm={() => chat.delete(id)}
    {onclose}
  />
{/if}

<style>
  div {
    display: flex;
    gap: 2px;
  }
  textarea {
    resize: none;
  }
</style>
