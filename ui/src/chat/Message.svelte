<script lang="ts">
  import EyeOff from "@lucide/svelte/icons/eye-off";
  import Pencil from "@lucide/svelte/icons/pencil";
  import type { Exchange } from "../bindings";
  import IconButton from "../controls/IconButton.svelte";
  import SentFile from "./SentFile.svelte";
  import Thumbnail from "./Thumbnail.svelte";
  import Versions from "./Versions.svelte";
  import { chat, type OpenChat } from "./chat.svelte";

  let { open, exchange, latest }: { open: OpenChat; exchange: Exchange; latest: boolean } =
    $props();
  const { view, draft } = $derived(open);
  const { id, reply } = $derived(exchange);
  const edited = $derived(draft.edited(id));
  const idle = $derived(!!chat.model && !view.busy);
  const wasRefused = $derived(
    !!reply.failure &&
      reply.failure.code !== "interrupted" &&
      reply.steps.every((step) => !step.text && !step.reasoning && !step.calls.length),
  );

  async function resend(event: SubmitEvent) {
    event.preventDefault();
    const [message, own] = [id, draft];
    if (await view.act({ type: "edit", message, text: edited?.trim() ?? "" })) own.edit(message);
  }
</script>

<div class="message">
  {#each exchange.files as file (file)}
    <SentFile id={file} withholdsPictures={exchange.withholds_images} />
  {/each}
  {#if exchange.images.length > 0}
    <div class="images">
      {#each exchange.images as image (image)}
        <figure class={{ unseen: exchange.withholds_images }}>
          <Thumbnail id={image} />
          {#if exchange.withholds_images}
            <figcaption class="inline caption" data-testid="image-unseen">
              <EyeOff size={12} />Not seen by the model
            </figcaption>
          {/if}
        </figure>
      {/each}
    </div>
  {/if}
  {#if edited !== undefined}
    <form class="stack" onsubmit={resend}>
      <textarea
        class="field"
        rows="3"
        aria-label="Edit the message"
        data-testid="edited-message"
        bind:value={() => edited, (text) => draft.edit(id, text)}
        {@attach (field) => field.focus()}
      ></textarea>
      <div class="inline">
        <span class="grow caption"
          >This version{latest ? "" : " and what follows it"} will be kept.</span
        >
        <button class="button" type="button" onclick={() => draft.edit(id)}>Cancel</button>
        <button
          class="button primary"
          data-testid="resend"
          disabled={!idle ||
            (!edited.trim() && exchange.images.length + exchange.files.length === 0)}>Send</button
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
          onclick={() => draft.edit(id, exchange.text)}
        /></span
      >
      {#if exchange.text}<p class="selectable" data-testid="message">{exchange.text}</p>{/if}
    </div>
    {#if wasRefused && !latest}
      <span class="inline caption" data-testid="message-unseen"
        ><EyeOff size={12} />Not seen by the model</span
      >
    {/if}
    <Versions {view} of="message" ids={exchange.versions} current={id} />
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
  .unseen :global(img) {
    opacity: 0.45;
    filter: grayscale(1);
  }
  p {
    padding: 7px 13px;
    border-radius: 17px;
    background: var(--accent-fill);
    color: white;
    white-space: pre-wrap;
    overflow-wrap: anywhere;
  }
  p::selection {
    background: rgb(255 255 255 / 35%);
  }
</style>
