<script lang="ts">
  import { tick } from "svelte";
  import { counted } from "../format";
  import ExchangeView from "./ExchangeView.svelte";
  import Remedies from "./Remedies.svelte";
  import type { OpenChat } from "./chat.svelte";

  const NEAR_END_PIXELS = 24;
  const NEAR_TOP_PIXELS = 200;
  let { open }: { open: OpenChat } = $props();
  const { view } = $derived(open);
  const { exchanges, earlier, forgotten, setback, system_prompt } = $derived(view.chat);
  const { busy } = $derived(view);
  const setbackIndex = $derived(
    exchanges.findIndex(({ versions }) => versions.includes(setback?.message ?? 0)),
  );
  let isReadingEarlier = false;
  let scroller: HTMLElement;
  let content: HTMLElement;
  let following = true;
  let lastTop = 0;

  function showEnd() {
    if (following) scroller.scrollTop = scroller.scrollHeight;
    // Content that shrinks moves the view up too, and that is not the reader's doing.
    lastTop = scroller.scrollTop;
  }

  // Only scrolling up lets go of the end: text may have grown since our own last scroll.
  function noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
    if (!following && scrollTop < NEAR_TOP_PIXELS && earlier > 0) void showEarlier();
  }

  /** WebKit does not keep the reader's place when content is added above it. */
  async function showEarlier() {
    if (isReadingEarlier) return;
    [isReadingEarlier, following] = [true, false];
    const anchor = content.querySelector("[data-testid=exchange]");
    const before = (anchor?.getBoundingClientRect().top ?? 0) + scroller.scrollTop;
    await view.showEarlier();
    await tick();
    if (anchor?.isConnected)
      scroller.scrollTop += anchor.getBoundingClientRect().top + scroller.scrollTop - before;
    isReadingEarlier = false;
  }

  $effect(() => {
    const observer = new ResizeObserver(showEnd);
    observer.observe(scroller);
    observer.observe(content);
    return () => observer.disconnect();
  });

  $effect(() => {
    following ||= busy;
    showEnd();
  });

  // The turns that come back below a failed attempt would push its message out of view.
  $effect(() => {
    if (busy || setbackIndex < 0 || setbackIndex === exchanges.length - 1) return;
    following = false;
    content.querySelector("[data-testid=chat-error]")?.scrollIntoView({ block: "center" });
  });
</script>

<!-- svelte-ignore a11y_no_noninteractive_tabindex (WebKit scrolls by keyboard only what has the focus) -->
<div
  class="scroller"
  role="log"
  aria-label="Conversation"
  aria-busy={busy}
  tabindex="0"
  bind:this={scroller}
  onscroll={noteScroll}
>
  <div class="column" bind:this={content}>
    {#if system_prompt}<p class="caption truncate">System prompt: {system_prompt}</p>{/if}
    {#if earlier > 0}
      <button class="button earlier" data-testid="show-earlier" onclick={showEarlier}
        >Show earlier messages</button
      >
    {/if}
    {#each exchanges as exchange, offset (earlier + offset)}
      {#if earlier + offset === forgotten && forgotten > 0}
        <div class="stack caption cutoff" data-testid="context-start">
          <div class="inline">
            <span class="grow">
              The model no longer sees the {counted(forgotten, "turn")} above{exchange.recap
                ? ", but has a summary."
                : "."}
            </span>
            <button
              class="button"
              data-testid="restore-context"
              disabled={busy}
              onclick={() => view.act({ type: "restore_context" })}>Restore</button
            >
          </div>
          {#if exchange.recap}
            <details>
              <summary>Summary</summary>
              <p class="selectable" data-testid="recap">{exchange.recap}</p>
            </details>
          {/if}
        </div>
      {/if}
      <ExchangeView {open} {exchange} index={earlier + offset} />
      {#if setback && offset === Math.max(0, setbackIndex) && !busy}
        <Remedies
          failure={setback.failure}
          modelName={setback.model}
          hasEarlierTurns={earlier + offset > forgotten}
          lead={setback.message === exchange.id
            ? "No new reply was written. "
            : "The edit got no reply, and is kept as another version. "}
          onretry={(remedy) => view.act({ type: "regenerate", message: setback.message, remedy })}
          ondismiss={() => view.act({ type: "dismiss_setback" })}
        />
      {/if}
    {/each}
  </div>
</div>

<style>
  .scroller {
    outline-offset: -3px;
    font-size: 14px;
    line-height: 1.5;
    font-variant-numeric: normal;
  }
  .earlier {
    justify-self: center;
    font-size: 12px;
  }
  .cutoff {
    padding: 8px 12px;
    border-radius: 8px;
    background: var(--fill);
  }
  .cutoff .button {
    height: 22px;
    color: var(--text);
  }
  .cutoff details p {
    margin-top: 4px;
    white-space: pre-wrap;
  }
</style>
