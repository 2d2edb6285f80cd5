<script lang="ts">
  import MessageCircle from "@lucide/svelte/icons/message-circle";
  import Screen from "../app/Screen.svelte";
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
  const { conversation, model } = $derived(chat);
  const models = $derived(overview.models.filter(canChat));
  const isMissing = $derived(model?.state === "missing");
  const invitation = $derived(
    model?.kind === "vlm"
      ? "Ask a question, or drop in an image."
      : "Ask a question. This model reads text only.",
  );
</script>

<Screen title={conversation.title || "Chat"}>
  {#snippet tools()}
    {#if model}
      <ModelSelect
        {models}
        testid="chat-model"
        disabled={conversation.busy}
        bind:value={chat.picked}
      />
      <KindPicker {model} testid="chat-kind" disabled={conversation.busy || isMissing} />
    {/if}
    <ChatActions />
  {/snippet}

  {#if conversation.exchanges.length > 0}
    {#key conversation}<Transcript />{/key}
  {:else if model && (isMissing || models.some(isUsable))}
    <Placeholder Icon={MessageCircle} title={model.name} text={model.reason ?? invitation}>
      {#if model.state === "loading"}
        <Activity label="Loading the model…" value={model.load_progress} />
      {:else if conversation.systemPrompt}
        <p class="caption truncate">System prompt: {conversation.systemPrompt}</p>
      {/if}
    </Placeholder>
  {:else}
    <FirstRun starters={overview.starters} />
  {/if}
  <Composer />
</Screen>
