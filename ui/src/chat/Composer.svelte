<script lang="ts">
  import ArrowUp from "@lucide/svelte/icons/arrow-up";
  import Paperclip from "@lucide/svelte/icons/paperclip";
  import Square from "@lucide/svelte/icons/square";
  import { shell } from "../app/shell.svelte";
  import type { ModelInfo } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import ChatControls from "./ChatControls.svelte";
  import DraftFiles from "./DraftFiles.svelte";
  import DraftImages from "./DraftImages.svelte";
  import DraftNotes from "./DraftNotes.svelte";
  import FileRemedies from "./FileRemedies.svelte";
  import UnseenImages from "./UnseenImages.svelte";
  import { chat, type OpenChat } from "./chat.svelte";
  import { Meter } from "./meter.svelte";

  const IME_KEY_CODE = 229;
  let { open, models }: { open: OpenChat; models: ModelInfo[] } = $props();
  const { view, draft } = $derived(open);
  const { model, picked } = $derived(chat);
  const meter = new Meter(() => open);
  let textarea: HTMLTextAreaElement;
  let picker: HTMLInputElement;

  $effect(() => {
    void shell.composerRequests;
    textarea.focus();
  });

  function send() {
    textarea.focus();
    void chat.send();
  }

  function sendOnEnter(event: KeyboardEvent) {
    // WebKit ends a composition before the Enter that confirms it; only the key code tells.
    const composing = event.isComposing || event.keyCode === IME_KEY_CODE;
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    event.preventDefault();
    send();
  }

  function attachPasted(event: ClipboardEvent) {
    const files = [...(event.clipboardData?.files ?? [])];
    if (files.length === 0) return;
    draft.addFiles(files);
    // A copied file brings its name along as text. Any other text was meant to be pasted.
    const text = event.clipboardData?.getData("text/plain") ?? "";
    if (files.some((file) => text.includes(file.name))) event.preventDefault();
  }

  function attachPicked() {
    draft.addFiles([...(picker.files ?? [])]);
    // Otherwise picking the same file again would not count as a change.
    picker.value = "";
    textarea.focus();
  }
</script>

<div class="column composer">
  {#if draft.problems.length > 0}
    <div class="problems">
      <Banner
        tone="problem"
        testid="attachment-problem"
        text={draft.problems.join("\n")}
        ondismiss={() => (draft.problems = [])}
      />
    </div>
  {/if}
  {#if view.problem}
    <Banner
      tone="problem"
      testid="chat-problem"
      text={view.problem}
      ondismiss={() => (view.problem = null)}
    />
  {/if}
  {#if model && chat.hasUnseenImages}
    <UnseenImages {model} {draft} />
  {:else if !model && picked && view.chat.options.model}
    <Banner
      tone="warning"
      testid="model-gone"
      text="This chat’s model, {picked}, is no longer here. Choose another above to go on."
    />
  {/if}
  <FileRemedies {draft} used={meter.used} />
  <ChatControls {view} {models} />
  <div class="box">
    {#if draft.images.length > 0}<DraftImages {draft} tokens={meter.imageTokens} />{/if}
    {#if draft.files.length > 0}<DraftFiles {draft} />{/if}
    <div class="line">
      <button
        class="icon-button"
        aria-label="Attach files"
        title="Attach images, documents, recordings or videos"
        onclick={() => picker.click()}
      >
        <Paperclip size={17} />
      </button>
      <input
        type="file"
        multiple
        hidden
        data-testid="image-picker"
        bind:this={picker}
        onchange={attachPicked}
      />
      <div class="grow autosize" data-text={draft.text}>
        <textarea
          rows="1"
          aria-label="Message"
          placeholder="Message"
          data-testid="composer"
          bind:this={textarea}
          bind:value={draft.text}
          onkeydown={sendOnEnter}
          onpaste={attachPasted}
        ></textarea>
      </div>
      {#if view.busy}
        <button
          class="icon-button round"
          aria-label="Stop"
          title="Stop (Esc)"
          data-testid="stop"
          onclick={() => view.act({ type: "stop" })}
        >
          <Square size={10} fill="currentColor" />
        </button>
      {:else}
        <button
          class="icon-button round"
          aria-label="Send"
          title="Send (Enter)"
          data-testid="send"
          disabled={!chat.canSend}
          onclick={send}
        >
          <ArrowUp size={16} strokeWidth={2.5} />
        </button>
      {/if}
    </div>
  </div>
  <DraftNotes {draft} used={meter.used} />
</div>

<style>
  .composer {
    gap: 6px;
    width: 100%;
    padding-block: 6px 10px;
  }
  .problems {
    max-height: 20vh;
    overflow-y: auto;
    white-space: pre-line;
  }
  .box {
    padding: 6px 6px 6px 8px;
    border: 1px solid var(--edge);
    border-radius: 20px;
    background: var(--field);
  }
  .box:has(textarea:focus) {
    border-color: var(--accent);
  }
  .line {
    display: flex;
    align-items: flex-end;
    gap: 6px;
  }
  /* A hidden copy of the text gives the textarea its height. */
  .autosize {
    position: relative;
    font-size: 14px;
    line-height: 20px;
    font-variant-numeric: normal;
  }
  .autosize::after {
    display: block;
    max-height: 30vh;
    padding: 3px 0;
    overflow: hidden;
    visibility: hidden;
    content: attr(data-text) " ";
    white-space: pre-wrap;
    overflow-wrap: break-word;
  }
  textarea {
    position: absolute;
    width: 100%;
    height: 100%;
    padding: 3px 0;
    outline: none;
    resize: none;
  }
  .round,
  .round:enabled:hover {
    border-radius: 50%;
    background: var(--accent-fill);
    color: white;
  }
</style>
