<script lang="ts">
  import CircleAlert from "@lucide/svelte/icons/circle-alert";
  import Ellipsis from "@lucide/svelte/icons/ellipsis";
  import { untrack } from "svelte";
  import { shell } from "../app/shell.svelte";
  import SearchField from "../controls/SearchField.svelte";
  import { chat } from "./chat.svelte";

  const MARKS = { approval: "Needs your approval", running: "Being answered", unseen: "New reply" };
  const entries = $derived(
    (chat.list.value ?? []).map(({ entry, is_running, needs_approval }) => {
      const isShown = shell.screen === "chat" && entry.id === chat.open?.view.id;
      const applies = {
        approval: needs_approval,
        running: is_running,
        unseen: entry.is_unseen && !isShown,
      };
      const mark = (["approval", "running", "unseen"] as const).find((own) => applies[own]);
      return { ...entry, isShown, mark };
    }),
  );

  $effect(() => {
    void chat.search;
    untrack(() => void chat.refreshList());
  });
</script>

{#if entries.length > 0 || chat.search || chat.list.problem || chat.list.waiting}
  <section aria-label="Chats">
    <SearchField label="Search chats" testid="chat-search" bind:value={chat.search} />
    <ul>
      {#each entries as { id, title, updated, isShown, mark } (id)}
        <li>
          <button
            class="inline"
            data-testid="chat-entry"
            data-mark={mark}
            title="{title}, {new Date(updated * 1000).toLocaleString()}"
            aria-current={isShown}
            onclick={() => chat.show(id)}
            ><span class="grow truncate">{title}</span>{#if mark}<span
                class={mark}
                role="img"
                aria-label={MARKS[mark]}
                title={MARKS[mark]}
                >{#if mark === "approval"}<CircleAlert
                    size={14}
                  />{:else if mark === "running"}<Ellipsis size={14} />{/if}</span
              >{/if}</button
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
    width: 100%;
    height: 28px;
    padding: 0 10px;
    border-radius: 7px;
    outline-offset: -3px;
  }
  button[aria-current="true"] {
    background: var(--accent-soft);
  }
  [role="img"] {
    display: grid;
    flex: none;
    color: var(--muted);
  }
  .approval[role="img"] {
    color: var(--warning);
  }
  .unseen {
    width: 8px;
    height: 8px;
    margin: 3px;
    border-radius: 50%;
    background: var(--accent);
  }
  .empty {
    padding: 4px 10px;
  }
</style>
