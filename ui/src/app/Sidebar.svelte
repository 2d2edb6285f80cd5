<script lang="ts">
  import Boxes from "@lucide/svelte/icons/boxes";
  import Gauge from "@lucide/svelte/icons/gauge";
  import MessageCircle from "@lucide/svelte/icons/message-circle";
  import Settings from "@lucide/svelte/icons/settings";
  import Bar from "../controls/Bar.svelte";
  import { formatShare, fraction } from "../format";
  import { memory } from "./backend.svelte";
  import { shell } from "./shell.svelte";

  const ITEMS = [
    { screen: "chat", label: "Chat", Icon: MessageCircle },
    { screen: "models", label: "Models", Icon: Boxes },
    { screen: "memory", label: "Memory", Icon: Gauge },
    { screen: "settings", label: "Settings", Icon: Settings },
  ] as const;
  const reading = $derived(memory.value);

  function switchByNumber(event: KeyboardEvent) {
    const item = ITEMS[Number(event.key) - 1];
    if (!item || !(event.metaKey || event.ctrlKey)) return;
    event.preventDefault();
    shell.screen = item.screen;
  }
</script>

<svelte:window onkeydown={switchByNumber} />

<aside>
  <nav aria-label="Screens">
    {#each ITEMS as { screen, label, Icon } (screen)}
      <button
        data-testid="nav-{screen}"
        aria-current={shell.screen === screen ? "page" : undefined}
        onclick={() => (shell.screen = screen)}
      >
        <Icon size={16} color="var(--accent)" />{label}
      </button>
    {/each}
  </nav>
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
    flex: 0 0 184px;
    flex-direction: column;
    justify-content: space-between;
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
    height: 32px;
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
    padding: 8px 10px;
  }
</style>
