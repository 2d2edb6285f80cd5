<!-- The downloads, across the top of a screen. -->
<script lang="ts">
  import DownloadStatus from "./DownloadStatus.svelte";
  import { downloader } from "./download.svelte";
</script>

{#if downloader.hasNews}<div class="stack"><DownloadStatus /></div>{/if}

<style>
  div {
    flex: none;
    gap: 10px;
    max-height: 32vh;
    padding: 10px 16px 10px 20px;
    overflow-y: auto;
    border-bottom: 1px solid var(--line);
  }
</style>
