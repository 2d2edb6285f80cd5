<!-- What keeps the draft's files from the model, and the buttons that mend it. -->
<script lang="ts">
  import { untrack } from "svelte";
  import { overview } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import type { FileChoice } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import DownloadStatus from "../discover/DownloadStatus.svelte";
  import { downloader } from "../discover/download.svelte";
  import { formatBytes, formatCount } from "../format";
  import { contextWindow, isUsable } from "../models/status";
  import VisionButton from "./VisionButton.svelte";
  import { chat } from "./chat.svelte";
  import type { Draft } from "./draft.svelte";
  import type { DraftFile } from "./draftFile.svelte";
  import { namePages, pagesWithin } from "./pages";

  /** Pages are offered that leave this much for the reply, or a quarter of the context. */
  const REPLY_TOKENS = 2048;
  const API_ADVICE = / (Use a vision model|It is set to be).*|, or send the text alone.*(?=\.$)/;

  let { draft, used }: { draft: Draft; used: number | null } = $props();
  const { model } = $derived(chat);
  const starter = $derived(overview.value?.speech_starter);
  const canTranscribe = $derived(
    !!overview.value?.models.some((own) => own.kind === "speech" && isUsable(own)),
  );
  const waiting = $derived(
    draft.files.filter((file) => file.lacksTranscript && file.progress === null),
  );
  const blocked = $derived(draft.files.find((file) => file.cost?.obstacle));
  const limit = $derived(model ? contextWindow(model, chat.picked) : null);
  const longest = $derived(
    draft.files
      .filter((file) => file.cost?.pages.length)
      .sort((a, b) => (b.cost?.tokens ?? 0) - (a.cost?.tokens ?? 0))[0],
  );
  const fitting = $derived.by(() => {
    if (!longest?.cost || !limit || used === null) return null;
    const { pages, tokens } = longest.cost;
    return pagesWithin(pages, limit - Math.min(REPLY_TOKENS, limit / 4) - (used - tokens));
  });

  $effect(() => {
    const due = canTranscribe ? waiting.filter((file) => !file.soundProblem) : [];
    untrack(() => due.forEach((file) => draft.transcribe(file)));
  });

  function choose(file: DraftFile, change: Partial<FileChoice>) {
    void shell.attempt(() => file.choose(change));
  }
</script>

{#if model && blocked?.cost?.obstacle}
  <Banner
    testid="file-unseen"
    text="{blocked.info?.name}: {blocked.cost.obstacle.message.replace(API_ADVICE, '')}"
  >
    {#if blocked.cost.obstacle.code === "vision_unavailable"}<VisionButton {model} />{/if}
    <button
      class="button"
      data-testid="use-text-alone"
      onclick={() => choose(blocked, { is_text_only: true })}>Use the text alone</button
    >
  </Banner>
{:else if longest?.cost && limit && used !== null && used >= limit}
  <Banner
    tone="warning"
    testid="file-too-long"
    text="{longest.info?.name} takes {formatCount(
      longest.cost.tokens,
    )} tokens, and does not fit in what is left of the context of {formatCount(
      limit,
    )}. Choose which pages to send."
  >
    {#if fitting}
      <button
        class="button primary"
        data-testid="use-fitting-pages"
        onclick={() => choose(longest, { pages: fitting })}
        >Use {namePages(fitting).toLowerCase()}</button
      >
    {/if}
  </Banner>
{/if}
{#if waiting.length > 0 && !canTranscribe && starter}
  <Banner
    testid="no-speech-model"
    text="There is no speech model on disk, so the sound of {waiting[0]?.info
      ?.name} cannot be transcribed."
  >
    {#if !downloader.hasNews}
      <button
        class="button primary"
        data-testid="get-speech-model"
        onclick={() => downloader.start(starter.repo)}
        >Get {starter.name} ({formatBytes(starter.size_bytes)})</button
      >
    {/if}
  </Banner>
  <DownloadStatus />
{/if}
{#each waiting.filter((file) => file.soundProblem) as file (file.id)}
  <Banner tone="problem" testid="sound-problem" text="{file.info?.name}: {file.soundProblem}">
    <button class="button" onclick={() => draft.transcribe(file)}>Retry</button>
  </Banner>
{/each}
