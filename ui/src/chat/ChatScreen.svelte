<script lang="ts">
  import MessageCircle from "@lucide/svelte/icons/message-circle";
  import Screen from "../app/Screen.svelte";
  import { shell } from "../app/shell.svelte";
  import type { Overview } from "../bindings";
  import Placeholder from "../controls/Placeholder.svelte";
  import FirstRun from "../discover/FirstRun.svelte";
  import KindPicker from "../models/KindPicker.svelte";
  import ModelSelect from "../models/ModelSelect.svelte";
  import { canChat, isUsable } from "../models/status";
  import Activity from "./Activity.svelte";
  import ChatActions from "./ChatActions.svelte";
  import Composer from "./Composer.svelte";
  import Transcript from "./Transcript.svelte";
  import { chat } from "./chat.svelte";

  let { overview }: { overview: Overview } = $props();
  const { open, model } = $derived(chat);
  const models = $derived(overview.models.filter(canChat));
  const isMissing = $derived(model?.state === "missing");
  const invitation = $derived(
    model?.kind === "vlm"
      ? "Ask a question, or drop in an image, a document, a recording or a video."
      : "Ask a question, or drop in a document or a recording. This model sees no images.",
  );

  /** The select also reports its own first value, which is no choice of the user's. */
  function choose(name: string | null) {
    if (name && name !== chat.picked) void chat.change({ model: name });
  }
</script>

<Screen title={open?.view.chat.title || "Chat"}>
  {#snippet tools()}
    {#if open}
      {#if models.length > 0}
        <ModelSelect
          {models}
          testid="chat-model"
          disabled={open.view.busy}
          bind:value={() => chat.picked, choose}
        />
      {/if}
      {#if model}<KindPicker
          {model}
          testid="chat-kind"
          disabled={open.view.busy || isMissing}
        />{/if}
      {#key open}<ChatActions view={open.view} />{/key}
    {/if}
  {/snippet}

  {#if !open}
    {#if shell.problem}
      <Placeholder Icon={MessageCircle} title="The chat did not open">
        <button class="button" onclick={() => chat.startOver()}>Try again</button>
      </Placeholder>
    {/if}
  {:else}
    {#key open}
      {#if open.view.chat.exchanges.length > 0}
        <Transcript {open} />
      {:else if model && (isMissing || models.some(isUsable))}
        <Placeholder Icon={MessageCircle} title={model.name} text={model.reason ?? invitation}>
          {#if model.state === "loading"}
            <Activity label="Loading the model…" value={model.load_progress} />
          {:else if open.view.chat.system_prompt}
            <p class="caption truncate">System prompt: {open.view.chat.system_prompt}</p>
          {/if}
        </Placeholder>
      {:else if models.some(isUsable)}
        <Placeholder Icon={MessageCircle} title="Choose a model" />
      {:else}
        <FirstRun starters={overview.starters} />
      {/if}
      <Composer {open} {models} />
    {/key}
  {/if}
</Screen>
