<!-- Takes drops anywhere in the window: as native events on Linux, as HTML5 events on macOS. -->
<script lang="ts">
  import FilePlus from "@lucide/svelte/icons/file-plus";
  import { onMount } from "svelte";
  import { shell } from "../app/shell.svelte";
  import { events } from "../bindings";
  import { chat } from "./chat.svelte";

  /** Enter and leave fire for every element crossed, so they are counted. */
  let enteredElements = $state(0);
  let hoveringNatively = $state(false);

  function land(fileCount: number) {
    enteredElements = 0;
    hoveringNatively = false;
    if (fileCount === 0)
      chat.open?.draft.report("That drop held no file. Save the image, then drop the saved file.");
    shell.openChat();
  }

  onMount(() => {
    void shell.attempt(async () => {
      await events.filesHovering.listen(({ payload }) => (hoveringNatively = payload));
      await events.filesDropped.listen(({ payload }) => {
        chat.open?.draft.addDropped(payload);
        land(payload.length);
      });
    });
  });

  // Left to itself, the webview would navigate to whatever is dropped.
  function claim(event: DragEvent) {
    event.preventDefault();
  }

  function enter(event: DragEvent) {
    claim(event);
    enteredElements += 1;
  }

  function drop(event: DragEvent) {
    claim(event);
    const files = [...(event.dataTransfer?.files ?? [])];
    chat.open?.draft.addFiles(files);
    land(files.length);
  }
</script>

<svelte:window
  ondragstart={claim}
  ondragenter={enter}
  ondragover={claim}
  ondragleave={() => (enteredElements = Math.max(0, enteredElements - 1))}
  ondrop={drop}
/>

{#if hoveringNatively || enteredElements > 0}
  <div>
    <FilePlus size={40} strokeWidth={1.25} />Drop images, documents, recordings or videos to add
    them to the chat
  </div>
{/if}

<style>
  div {
    position: fixed;
    inset: 8px;
    display: grid;
    place-content: center;
    justify-items: center;
    gap: 10px;
    border: 2px dashed var(--accent);
    border-radius: 12px;
    background: color-mix(in srgb, var(--page) 92%, transparent);
    color: var(--accent);
    font-size: 15px;
    font-weight: 500;
    pointer-events: none;
  }
</style>
