<!-- Under the composer: what holds the draft back, and how full the context is. -->
<script lang="ts">
  import Bar from "../controls/Bar.svelte";
  import { formatCount, fraction } from "../format";
  import { contextWindow, STATE_LABELS } from "../models/status";
  import { chat } from "./chat.svelte";
  import type { Draft } from "./draft.svelte";

  /** `used` is null while it is unknown. */
  let { draft, used }: { draft: Draft; used: number | null } = $props();
  const { model } = $derived(chat);
  const limit = $derived(model && contextWindow(model, chat.picked));
</script>

<div class="inline caption notes">
  <p class="grow" role="status">
    {#if draft.sending && draft.isReading}
      The message will be sent once its attachments are read.
    {:else if model}
      {model.state === "unloaded" ? "The model loads when you send" : STATE_LABELS[model.state]}
    {/if}
  </p>
  {#if limit && used !== null}
    <span class={{ danger: used >= limit }} data-testid="context-meter"
      >{formatCount(used)} of {formatCount(limit)} tokens</span
    >
    <div class="meter"><Bar label="Context in use" value={fraction(used, limit)} /></div>
  {/if}
</div>

<style>
  .notes {
    min-height: 16px;
    padding: 0 12px;
  }
  .meter {
    width: 56px;
  }
</style>
