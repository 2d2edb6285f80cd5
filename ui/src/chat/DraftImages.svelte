<script lang="ts">
  import X from "@lucide/svelte/icons/x";
  import { shell } from "../app/shell.svelte";
  import Bar from "../controls/Bar.svelte";
  import { counted } from "../format";
  import Thumbnail from "./Thumbnail.svelte";
  import type { Draft } from "./draft.svelte";

  /** `tokens` is by attachment. */
  let { draft, tokens }: { draft: Draft; tokens: Partial<Record<number, number>> } = $props();
</script>

{#snippet count(tokens?: number)}
  {#if tokens}<span class="caption" data-testid="image-cost">{counted(tokens, "token")}</span>{/if}
{/snippet}

<ul aria-label="Attached images">
  {#each draft.images as image (image.key)}
    <li data-testid={image.id === null ? "attachment-reading" : "attachment"}>
      {#if image.id !== null}
        <Thumbnail id={image.id} small />
        {@render count(tokens[image.id])}
      {:else}
        <div class="grow reading"><Bar label="Reading {image.name}" value={null} /></div>
      {/if}
      <button
        aria-label="Remove {image.name}"
        onclick={() => shell.attempt(() => draft.remove(image))}
      >
        <X size={11} strokeWidth={3} />
      </button>
    </li>
  {/each}
</ul>

<style>
  ul {
    display: flex;
    gap: 10px;
    padding: 8px 8px 22px 4px;
    overflow-x: auto;
  }
  li {
    position: relative;
    display: flex;
    flex: 0 0 72px;
    align-items: center;
    height: 56px;
    border-radius: 9px;
    background: var(--fill);
  }
  span {
    position: absolute;
    inset: 100% -5px auto;
    padding-top: 2px;
    font-size: 10.5px;
    text-align: center;
    white-space: nowrap;
  }
  .reading {
    padding: 10px;
  }
  button {
    position: absolute;
    top: -5px;
    right: -5px;
    display: grid;
    place-items: center;
    width: 18px;
    height: 18px;
    border-radius: 50%;
    background: var(--muted);
    color: var(--page);
  }
</style>
