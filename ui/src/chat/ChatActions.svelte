<!-- What can be done to the conversation as a whole. -->
<script lang="ts">
  import Pencil from "@lucide/svelte/icons/pencil";
  import ScrollText from "@lucide/svelte/icons/scroll-text";
  import Share from "@lucide/svelte/icons/share";
  import SquarePen from "@lucide/svelte/icons/square-pen";
  import Trash from "@lucide/svelte/icons/trash-2";
  import { commands, type ExportFormat } from "../bindings";
  import IconButton from "../controls/IconButton.svelte";
  import Sheet from "../controls/Sheet.svelte";
  import { chat } from "./chat.svelte";

  type Question = "system" | "rename" | "export" | "delete";
  const conversation = $derived(chat.conversation);
  const id = $derived(conversation.id);
  let asking = $state<Question | null>(null);
  let text = $state("");
  let format = $state<ExportFormat>("markdown");

  function ask(question: Question, current = "") {
    [asking, text] = [question, current];
  }
  const onclose = () => (asking = null);

  async function remove(id: number) {
    await chat.delete(id);
    onclose();
  }
</script>

<div>
  <IconButton
    Icon={ScrollText}
    label="System prompt"
    testid="system-prompt"
    onclick={() => ask("system", conversation.systemPrompt)}
  />
  <IconButton
    Icon={Pencil}
    label="Rename chat"
    testid="rename-chat"
    disabled={id === null}
    onclick={() => ask("rename", conversation.title)}
  />
  <IconButton
    Icon={Share}
    label="Export chat"
    testid="export-chat"
    disabled={id === null}
    onclick={() => ask("export")}
  />
  <IconButton
    Icon={Trash}
    label="Delete chat"
    testid="delete-chat"
    disabled={id === null}
    onclick={() => ask("delete")}
  />
  <IconButton
    Icon={SquarePen}
    label="New chat"
    testid="new-chat"
    disabled={conversation.exchanges.length === 0}
    onclick={() => chat.startOver()}
  />
</div>

{#if asking === "system"}
  <Sheet
    title="System prompt"
    text="The model reads this before every message of this chat."
    action="Save"
    onconfirm={() => conversation.setSystemPrompt(text.trim())}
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
{:else if asking === "rename" && id !== null}
  <Sheet title="Rename this chat" action="Rename" onconfirm={() => chat.rename(id, text)} {onclose}>
    <input
      class="field"
      aria-label="Name"
      data-testid="sheet-text"
      bind:value={text}
      onfocus={(event) => event.currentTarget.select()}
    />
  </Sheet>
{:else if asking === "export" && id !== null}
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
{:else if asking === "delete" && id !== null}
  <Sheet
    title="Delete “{conversation.title}”?"
    text="Its messages and images cannot be brought back."
    action="Delete"
    destructive
    onconfirm={() => remove(id)}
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
