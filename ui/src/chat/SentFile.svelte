<script lang="ts">
  import { untrack } from "svelte";
  import { Query } from "../app/query.svelte";
  import { commands, type FileInfo } from "../bindings";
  import FileCard from "./FileCard.svelte";

  let { id, withholdsPictures }: { id: number; withholdsPictures: boolean } = $props();
  const file = new Query<FileInfo>();

  $effect(() => {
    const wanted = id;
    untrack(() => void file.ask(() => commands.fileInfo(wanted)));
  });
</script>

{#if file.value}
  <FileCard info={file.value} {withholdsPictures} />
{:else if file.problem}
  <span class="caption danger">{file.problem}</span>
{/if}
