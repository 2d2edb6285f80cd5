<script lang="ts">
  import { onMount, untrack } from "svelte";
  import { commands, events } from "../bindings";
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
    void shell.attempt(async () => {
      await events.chatChanged.listen(({ payload }) => chat.noteChange(payload));
      await chat.load(null);
    });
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

  let visibility = $state<Document["visibilityState"]>("visible");
  const inView = $derived(
    shell.screen === "chat" && visibility === "visible" ? (chat.open?.view.id ?? null) : null,
  );
  $effect(() => {
    // At worst, a chat keeps its mark.
    commands.watchChat(inView).then(chat.refreshList, () => {});
  });

  // For the benchmark of the launch.
  const ready = $derived(overview.value !== null && chat.open !== null);
  $effect(() => {
    if (ready) requestAnimationFrame(() => performance.mark("ready"));
  });

  /** Only the chat in view stops, and not for an Esc that is meant for another field or a sheet. */
  function stopOnEscape({ key, isComposing, target }: KeyboardEvent) {
    const inField =
      target instanceof Element &&
      target.matches("input, select, textarea:not([data-testid=composer])");
    const isClaimed = isComposing || inField || document.querySelector("dialog[open]");
    if (key === "Escape" && !isClaimed && inView !== null && chat.open?.view.busy)
      void chat.act({ type: "stop" });
  }
</script>

<svelte:window onkeydown={stopOnEscape} />
<svelte:document bind:visibilityState={visibility} />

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
