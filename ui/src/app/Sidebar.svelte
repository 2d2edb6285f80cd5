<script lang="ts">
  import Boxes from "@lucide/svelte/icons/boxes";
  import Download from "@lucide/svelte/icons/download";
  import Gauge from "@lucide/svelte/icons/gauge";
  import MessageCircle from "@lucide/svelte/icons/message-circle";
  import Plug from "@lucide/svelte/icons/plug";
  import Settings from "@lucide/svelte/icons/settings";
  import Timer from "@lucide/svelte/icons/timer";
  import ChatList from "../chat/ChatList.svelte";
  import { chat } from "../chat/chat.svelte";
  import Bar from "../controls/Bar.svelte";
  import { formatShare, fraction } from "../format";
  import { memory } from "./backend.svelte";
  import { shell } from "./shell.svelte";

  const ITEMS = [
    { screen: "chat", label: "Chat", Icon: MessageCircle },
    { screen: "models", label: "Models", Icon: Boxes },
    { screen: "discover", label: "Get Models", Icon: Download },
    { screen: "memory", label: "Memory", Icon: Gauge },
    { screen: "benchmarks", label: "Benchmarks", Icon: Timer },
    { screen: "connect", label: "Connect", Icon: Plug },
    { screen: "settings", label: "Settings", Icon: Settings },
  ] as const;
  const reading = $derived(memory.value);

  function followShortcut(event: KeyboardEvent) {
    if (!(event.metaKey || event.ctrlKey)) return;
    const item = ITEMS[Number(event.key) - 1];
    if (item) shell.screen = item.screen;
    else if (event.key === ",") shell.screen = "settings";
    else if (event.key === "n" && event.metaKey === navigator.platform.startsWith("Mac"))
      void chat.startOver();
    else return;
    event.preventDefault();
  }
</script>

<svelte:window onkeydown={followShortcut} />

<aside>
  <nav aria-label="Screens">
    {#each ITEMS as { screen, label, Icon } (screen)}
      <button
        data-testid="nav-{screen === 'benchmarks' ? 'trials' : screen}"
        aria-current={shell.screen === screen ? "page" : undefined}
        onclick={() => (shell.screen = screen)}
      >
        <Icon size={16} color="var(--accent)" />{label}
      </button>
    {/each}
  </nav>
  <ChatList />
  {#if reading}
    <div class="meter caption">
      <strong>Memory</strong>
      <Bar label="Memory in use" value={fraction(reading.process_bytes, reading.ceiling_bytes)} />
      {formatShare(reading.process_bytes, reading.ceiling_bytes)}
    </div>
  {/if}
</aside>

<style>
  aside {
    display: flex;
    flex: none;
    flex-direction: column;
    gap: 12px;
    width: 212px;
    padding: 10px;
    border-right: 1px solid var(--line);
    background: var(--sidebar);
  }
  nav {
    display: grid;
    gap: 2px;
  }
  button {
    display: flex;
    align-items: center;
    gap: 8px;
    height: 30px;
    padding: 0 10px;
    border-radius: 7px;
  }
  button[aria-current] {
    background: var(--fill-strong);
    font-weight: 500;
  }
  .meter {
    display: grid;
    gap: 6px;
    margin-top: auto;
    padding: 0 10px 8px;
  }
</style>
