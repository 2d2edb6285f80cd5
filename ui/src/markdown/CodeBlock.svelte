<script lang="ts">
  import CopyButton from "../controls/CopyButton.svelte";

  let { code, language }: { code: string; language: string } = $props();
  const name = $derived(language.split(/\s/)[0] ?? "");
  // Loaded at its first use, so that the window opens sooner.
  const highlighter = import("./highlight");
</script>

<figure>
  <figcaption class="inline caption">
    <span class="grow truncate">{language}</span><CopyButton text={code} label="Copy the code" />
  </figcaption>
  <pre
    class="code">{#await highlighter}{code}{:then { highlight }}{#each highlight(code, name) as { text, style }, index (index)}<span
          class={style}>{text}</span
        >{/each}{/await}</pre>
</figure>

<style>
  figure {
    border: 1px solid var(--line);
    border-radius: 8px;
    background: var(--group);
  }
  figcaption {
    padding: 2px 4px 0 12px;
    -webkit-user-select: none;
    user-select: none;
  }
  pre {
    padding: 0 12px 12px;
    white-space: pre-wrap;
  }
</style>
