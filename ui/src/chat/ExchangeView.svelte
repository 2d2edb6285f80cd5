<!-- A message, and the reply to it or the two that stand side by side. -->
<script lang="ts">
  import RefreshCw from "@lucide/svelte/icons/refresh-cw";
  import type { Exchange } from "../bindings";
  import IconButton from "../controls/IconButton.svelte";
  import Message from "./Message.svelte";
  import ReplyView from "./ReplyView.svelte";
  import Versions from "./Versions.svelte";
  import { chat, type OpenChat } from "./chat.svelte";

  /** `index` counts from the chat's first exchange. */
  let { open, exchange, index }: { open: OpenChat; exchange: Exchange; index: number } = $props();
  const { view } = $derived(open);
  const { earlier, exchanges, forgotten } = $derived(view.chat);
  const { reply, beside } = $derived(exchange);
  const latest = $derived(index === earlier + exchanges.length - 1);
  const shared = $derived({
    view,
    message: exchange.id,
    latest,
    hasEarlierTurns: index > forgotten,
  });
</script>

{#snippet versions()}<Versions
    {view}
    of="reply"
    ids={exchange.reply_versions}
    current={reply.id}
  />{/snippet}

<div
  class={["exchange", { forgotten: index < forgotten }]}
  data-testid="exchange"
  data-forgotten={index < forgotten}
>
  <Message {open} {exchange} {latest} />
  {#if beside}
    <div class="stack">
      <div class="pair">
        {#each [reply, beside].sort((a, b) => a.id - b.id) as own (own.id)}
          <div
            class={["answer", { chosen: own === reply }]}
            data-testid="answer"
            data-chosen={own === reply}
          >
            <ReplyView {...shared} stored={own}>
              {#snippet heading(author)}
                <div class="inline heading">
                  <strong class="grow truncate" title={author}>{author}</strong>
                  {#if own === reply}
                    <span class="caption">The chat goes on from this</span>
                  {:else}
                    <button
                      class="button"
                      data-testid="choose-answer"
                      disabled={view.busy}
                      onclick={() => view.act({ type: "choose", version: { reply: own.id } })}
                      >Go on from this</button
                    >
                  {/if}
                </div>
              {/snippet}
            </ReplyView>
          </div>
        {/each}
      </div>
      <div class="inline">
        {@render versions()}
        <IconButton
          Icon={RefreshCw}
          size={14}
          label="Regenerate"
          testid={latest ? "regenerate" : "regenerate-earlier"}
          disabled={!chat.model || view.busy}
          onclick={() => view.act({ type: "regenerate", message: exchange.id, remedy: null })}
        />
      </div>
    </div>
  {:else}
    <ReplyView {...shared} stored={reply}>{@render versions()}</ReplyView>
  {/if}
</div>

<style>
  .exchange {
    display: grid;
    grid-template-columns: minmax(0, 1fr);
    gap: 22px;
  }
  .forgotten {
    margin-left: -14px;
    padding-left: 12px;
    border-left: 2px dashed var(--edge);
    --accent-fill: #6e6e73;
  }
  .pair {
    display: grid;
    grid-template-columns: repeat(2, minmax(0, 1fr));
    gap: 12px;
  }
  .answer {
    padding: 10px 12px;
    border: 1px solid var(--line);
    border-radius: 10px;
  }
  .chosen {
    border-color: var(--accent);
  }
  .heading {
    min-height: 26px;
    font-size: 12px;
  }
</style>
