<script lang="ts">
  import EyeOff from "@lucide/svelte/icons/eye-off";
  import Pencil from "@lucide/svelte/icons/pencil";
  import IconButton from "../controls/IconButton.svelte";
  import { chat } from "./chat.svelte";
  import type { Exchange } from "./conversation.svelte";

  let { exchange }: { exchange: Exchange } = $props();
  let edited = $state<string | null>(null);
  const idle = $derived(!!chat.model && !chat.answering);
  const latest = $derived(exchange === chat.conversation.exchanges.at(-1));

  function resend(event: SubmitEvent) {
    event.preventDefault();
    const text = edited?.trim() ?? "";
    void chat.answer((conversation, responder) => conversation.resend(responder, exchange, text));
  }
</script>

<div class="message">
  {#if exchange.images.length > 0}
    <div class="images">
      {#each exchange.images as { id, name, thumbnail, width, height } (id)}
        <figure class={{ unseen: exchange.imagesWithheld }}>
          <img src={thumbnail} alt={name} title="{name}, {width} × {height}" />
          {#if exchange.imagesWithheld}
            <figcaption class="inline caption" data-testid="image-unseen">
              <EyeOff size={12} />Not seen by the model
            </figcaption>
          {/if}
        </figure>
      {/each}
    </div>
  {/if}
  {#if edited !== null}
    <form class="stack" onsubmit={resend}>
      <textarea
        class="field"
        rows="3"
        aria-label="Edit the message"
        data-testid="edited-message"
        bind:value={edited}
        {@attach (field) => field.focus()}
      ></textarea>
      <div class="inline">
        <span class="grow caption">{latest ? "" : "The messages after it will be removed."}</span>
        <button class="button" type="button" onclick={() => (edited = null)}>Cancel</button>
        <button
          class="button primary"
          data-testid="resend"
          disabled={!idle || (!edited.trim() && exchange.images.length === 0)}>Send</button
        >
      </div>
    </form>
  {:else}
    <div class="inline">
      <span class="edit"
        ><IconButton
          Icon={Pencil}
          size={13}
          label="Edit and resend"
          testid="edit-message"
          disabled={!idle}
          onclick={() => (edited = exchange.text)}
        /></span
      >
      {#if exchange.text}<p class="selectable" data-testid="message">{exchange.text}</p>{/if}
    </div>
  {/if}
</div>

<style>
  .message,
  figure {
    display: grid;
    justify-items: end;
    gap: 6px;
  }
  .message {
    margin-left: 15%;
  }
  form {
    width: 100%;
  }
  textarea {
    resize: vertical;
  }
  .message:not(:hover, :focus-within) .edit {
    opacity: 0.4;
  }
  .images {
    display: flex;
    flex-wrap: wrap;
    justify-content: flex-end;
    gap: 8px;
  }
  img {
    min-width: 32px;
    max-width: 220px;
    height: 120px;
    border: 1px solid var(--line);
    border-radius: 12px;
    object-fit: contain;
  }
  .unseen img {
    opacity: 0.45;
    filter: grayscale(1);
  }
  p {
    padding: 7px 13px;
    border-radius: 17px;
    background: var(--accent-fill);
    color: white;
    white-space: pre-wrap;
  }
  p::selection {
    background: rgb(255 255 255 / 35%);
  }
</style>
