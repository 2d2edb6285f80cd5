<!-- A stored image. It is read only once it is shown, so a long chat opens without its pictures. -->
<script lang="ts">
  import ImageOff from "@lucide/svelte/icons/image-off";
  import { untrack } from "svelte";
  import { Query } from "../app/query.svelte";
  import { commands, type Attachment } from "../bindings";

  let { id, small = false }: { id: number; small?: boolean } = $props();
  const image = new Query<Attachment>();

  $effect(() => {
    const wanted = id;
    untrack(() => void image.ask(() => commands.attachment(wanted)));
  });
</script>

{#if image.value}
  <img
    class={{ small }}
    src={image.value.thumbnail}
    alt={image.value.name}
    title="{image.value.name}, {image.value.width} × {image.value.height}"
  />
{:else}
  <div class={{ small }} title={image.problem}>
    {#if image.problem}<ImageOff size={16} />{/if}
  </div>
{/if}

<style>
  img,
  div {
    display: grid;
    place-items: center;
    min-width: 32px;
    max-width: 220px;
    height: 120px;
    border: 1px solid var(--line);
    border-radius: 12px;
    object-fit: contain;
  }
  div {
    width: 120px;
    background: var(--fill);
  }
  .small {
    width: 72px;
    height: 56px;
    border-radius: 9px;
    object-fit: cover;
  }
</style>
