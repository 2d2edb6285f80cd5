<script lang="ts">
  import Message from "./Message.svelte";
  import ReplyView from "./ReplyView.svelte";
  import { chat } from "./chat.svelte";

  const NEAR_END_PIXELS = 24;
  const exchanges = $derived(chat.conversation.exchanges);
  let scroller: HTMLElement;
  let content: HTMLElement;
  let following = true;
  let lastTop = 0;

  function showEnd() {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }

  // Only scrolling up lets go of the end: text may have grown since our own last scroll.
  function noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  }

  $effect(() => {
    const observer = new ResizeObserver(showEnd);
    observer.observe(scroller);
    observer.observe(content);
    return () => observer.disconnect();
  });

  $effect(() => {
    following = exchanges.length > 0;
    showEnd();
  });
</script>

<!-- svelte-ignore a11y_no_noninteractive_tabindex (WebKit scrolls by keyboard only what has the focus) -->
<div
  class="scroller"
  role="log"
  aria-label="Conversation"
  aria-busy={chat.conversation.busy}
  tabindex="0"
  bind:this={scroller}
  onscroll={noteScroll}
>
  <div class="column" bind:this={content}>
    {#if chat.conversation.systemPrompt}<p class="caption truncate">
        System prompt: {chat.conversation.systemPrompt}
      </p>{/if}
    {#each exchanges as exchange (exchange)}
      <Message {exchange} />
      <ReplyView reply={exchange.reply} latest={exchange === exchanges.at(-1)} />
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
</style>
