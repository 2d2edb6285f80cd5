<script lang="ts">
  import { onMount, untrack } from "svelte";
  import { events } from "../bindings";
  import ChatScreen from "../chat/ChatScreen.svelte";
  import DropTarget from "../chat/DropTarget.svelte";
  import { chat } from "../chat/chat.svelte";
  import ConnectScreen from "../connect/ConnectScreen.svelte";
  import Pending from "../controls/Pending.svelte";
  import DiscoverScreen from "../discover/DiscoverScreen.svelte";
  import MemoryScreen from "../memory/MemoryScreen.svelte";
  import ModelsScreen from "../models/ModelsScreen.svelte";
  import SettingsScreen from "../settings/SettingsScreen.svelte";
  import BenchmarksScreen from "../benchmarks/BenchmarksScreen.svelte";
  import Sidebar from "./Sidebar.svelte";
  import { memory, overview } from "./backend.svelte";
  import { shell } from "./shell.svelte";

  const SCREENS = {
    chat: ChatScreen,
    models: ModelsScreen,
    discover: DiscoverScreen,
    memory: MemoryScreen,
    benchmarks: BenchmarksScreen,
    connect: ConnectScreen,
    settings: SettingsScreen,
  };
  const Current = $derived(SCREENS[shell.screen]);

  onMount(() => {
    void overview.refresh();
    void memory.refresh();
    void shell.attempt(() =>
      events.screenRequested.listen(({ payload }) =>
        payload === "chat" ? shell.openChat() : (shell.screen = payload),
      ),
    );
  });

  $effect(() => {
    const models = overview.value?.models ?? [];
    untrack(() => chat.follow(models));
  });

  // For the benchmark of the launch.
  const ready = $derived(overview.value !== null);
  $effect(() => {
    if (ready) requestAnimationFrame(() => performance.mark("ready"));
  });

  function stopOnEscape(event: KeyboardEvent) {
    const isClaimed = event.isComposing || document.querySelector("dialog[open]");
    if (event.key === "Escape" && !isClaimed) void chat.stop();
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
