<script lang="ts">
  import { untrack } from "svelte";
  import { shell } from "../app/shell.svelte";
  import SearchField from "../controls/SearchField.svelte";
  import { chat } from "./chat.svelte";

  const entries = $derived(chat.list.value ?? []);

  $effect(() => {
    void chat.search;
    untrack(() => void chat.refreshList());
  });
</script>

{#if entries.length > 0 || chat.search || chat.list.problem || chat.list.waiting}
  <section aria-label="Chats">
    <SearchField label="Search chats" testid="chat-search" bind:value={chat.search} />
    <ul>
      {#each entries as { id, title, updated } (id)}
        <li>
          <button
            class="truncate"
            data-testid="chat-entry"
            title="{title}, {new Date(updated * 1000).toLocaleString()}"
            aria-current={shell.screen === "chat" && id === chat.conversation.id}
            onclick={() => chat.open(id)}>{title}</button
          >
        </li>
      {:else}
        <li class="caption empty">
          {chat.list.problem ?? (chat.search ? "No chat has those words." : "")}
        </li>
      {/each}
    </ul>
  </section>
{/if}

<style>
  section {
    display: flex;
    flex: 1;
    flex-direction: column;
    gap: 6px;
    min-height: 0;
  }
  ul {
    overflow-y: auto;
  }
  button {
    display: block;
    width: 100%;
    height: 28px;
    padding: 0 10px;
    border-radius: 7px;
    outline-offset: -3px;
  }
  button[aria-current="true"] {
    background: var(--accent-soft);
  }
  .empty {
    padding: 4px 10px;
  }
</style>
