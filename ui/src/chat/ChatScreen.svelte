<script lang="ts">
  import MessageCircle from "@lucide/svelte/icons/message-circle";
  import SquarePen from "@lucide/svelte/icons/square-pen";
  import Screen from "../app/Screen.svelte";
  import type { Overview } from "../bindings";
  import Placeholder from "../controls/Placeholder.svelte";
  import FirstRun from "../models/FirstRun.svelte";
  import KindPicker from "../models/KindPicker.svelte";
  import { canChat, isUsable, STATE_LABELS } from "../models/status";
  import Activity from "./Activity.svelte";
  import Composer from "./Composer.svelte";
  import Transcript from "./Transcript.svelte";
  import { chat } from "./chat.svelte";

  let { overview }: { overview: Overview } = $props();
  const { conversation } = chat;
  const model = $derived(chat.model);
  const invitation = $derived(
    model?.kind === "vlm"
      ? "Ask a question, or drop in an image."
      : "Ask a question. This model reads text only.",
  );
</script>

<Screen title="Chat">
  {#snippet tools()}
    {#if model}
      <span class="caption">{STATE_LABELS[model.state]}</span>
      <select
        class="field"
        aria-label="Model"
        data-testid="chat-model"
        disabled={conversation.busy}
        bind:value={chat.modelId}
      >
        {#each overview.models.filter(canChat) as { id, name } (id)}<option value={id}
            >{name}</option
          >{/each}
      </select>
      <KindPicker {model} testid="chat-kind" disabled={conversation.busy} />
    {/if}
    <button
      class="icon-button"
      data-testid="new-chat"
      aria-label="New chat"
      title="New chat"
      disabled={conversation.exchanges.length === 0}
      onclick={() => chat.startOver()}
    >
      <SquarePen size={17} />
    </button>
  {/snippet}

  {#if conversation.exchanges.length > 0}
    <Transcript />
  {:else if model && overview.models.filter(canChat).some(isUsable)}
    <Placeholder Icon={MessageCircle} title={model.name} text={model.reason ?? invitation}>
      {#if model.state === "loading"}<Activity
          label="Loading the model…"
          value={model.load_progress}
        />{/if}
    </Placeholder>
  {:else}
    <FirstRun starter={overview.starter} />
  {/if}
  <Composer />
</Screen>

<style>
  select {
    flex: 0 1 260px;
  }
</style>
