<script lang="ts">
  import { onMount, untrack } from "svelte";
  import { events } from "../bindings";
  import ChatScreen from "../chat/ChatScreen.svelte";
  import DropTarget from "../chat/DropTarget.svelte";
  import { chat } from "../chat/chat.svelte";
  import Pending from "../controls/Pending.svelte";
  import MemoryScreen from "../memory/MemoryScreen.svelte";
  import ModelsScreen from "../models/ModelsScreen.svelte";
  import SettingsScreen from "../settings/SettingsScreen.svelte";
  import Sidebar from "./Sidebar.svelte";
  import { memory, overview } from "./backend.svelte";
  import { shell } from "./shell.svelte";

  const SCREENS = {
    chat: ChatScreen,
    models: ModelsScreen,
    memory: MemoryScreen,
    settings: SettingsScreen,
  };
  const Current = $derived(SCREENS[shell.screen]);

  onMount(() => {
    void overview.refresh();
    void memory.refresh();
    void shell.attempt(() => events.chatRequested.listen(() => shell.openChat()));
  });

  $effect(() => {
    const models = overview.value?.models ?? [];
    untrack(() => chat.follow(models));
  });

  function stopOnEscape(event: KeyboardEvent) {
    if (event.key === "Escape" && !event.isComposing) void chat.stop();
  }
</script>

<svelte:window onkeydown={stopOnEscape} />

<div class="window">
  <Sidebar />
  <main>
    {#if overview.value}
      <Current overview={overview.value} />
    {:else}
      <Pending source={overview} waiting="Looking for models…" failed="Could not list the models" />
    {/if}
  </main>
</div>
<DropTarget />

<style>
  .window {
    display: flex;
    height: 100vh;
  }
  main {
    display: flex;
    flex: 1;
    flex-direction: column;
    min-width: 0;
  }
</style>
