<!-- A document, a recording or a video: what it is, and what of it the model gets. -->
<script lang="ts">
  import AudioLines from "@lucide/svelte/icons/audio-lines";
  import FileText from "@lucide/svelte/icons/file-text";
  import Film from "@lucide/svelte/icons/film";
  import type { Snippet } from "svelte";
  import type { FileInfo } from "../bindings";
  import { counted, formatBytes, formatClock } from "../format";
  import { namePages } from "./pages";

  type Props = {
    info: FileInfo;
    tokens?: number | null;
    withholdsPictures?: boolean;
    /** Stands for what is said of its sound. */
    status?: string | null;
    children?: Snippet;
  };
  let { info, tokens, withholdsPictures = false, status, children }: Props = $props();
  const { name, outline, choice, transcript } = $derived(info);
  const Icon = $derived(outline.pages ? FileText : outline.seconds ? Film : AudioLines);
  const extent = $derived.by(() => {
    if (outline.seconds) return formatClock(outline.seconds);
    if (!outline.pages) return formatBytes(outline.size_bytes);
    if (!choice.pages) return counted(outline.pages, "page");
    return `${namePages(choice.pages)} of ${outline.pages}`;
  });
  const sound = $derived(
    transcript === null ? "Sound not heard" : transcript === "" ? "No speech" : null,
  );
  const facts = $derived([
    extent,
    tokens && counted(tokens, "token"),
    outline.has_pictures && (choice.is_text_only || withholdsPictures) && "Pictures not seen",
    outline.has_sound && (status ?? sound),
  ]);
</script>

<div class="card" data-testid="file">
  <div class="inline">
    <Icon size={22} strokeWidth={1.5} color="var(--accent)" />
    <div class="grow">
      <p class="truncate" title={name}>{name}</p>
      <p class="caption" data-testid="file-facts">{facts.filter(Boolean).join(" · ")}</p>
    </div>
    {@render children?.()}
  </div>
  {#if transcript}
    <details>
      <summary class="caption">Transcript</summary>
      <p class="selectable" data-testid="transcript">{transcript}</p>
    </details>
  {/if}
</div>

<style>
  .card {
    min-width: 0;
    max-width: 100%;
    padding: 7px 10px;
    border-radius: 12px;
    background: var(--fill);
  }
  .inline {
    gap: 10px;
  }
  details {
    margin: 2px 0 0 32px;
  }
  details p {
    max-height: 140px;
    margin-top: 4px;
    overflow-y: auto;
    white-space: pre-wrap;
    overflow-wrap: anywhere;
  }
</style>
