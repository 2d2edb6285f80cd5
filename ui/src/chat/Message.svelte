<script lang="ts">
  import EyeOff from "@lucide/svelte/icons/eye-off";
  import type { Exchange } from "./conversation.svelte";

  let { exchange }: { exchange: Exchange } = $props();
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
  {#if exchange.text}<p class="selectable">{exchange.text}</p>{/if}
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
    background: var(--accent);
    color: white;
    white-space: pre-wrap;
  }
  p::selection {
    background: rgb(255 255 255 / 35%);
  }
</style>
