<script lang="ts">
  import FolderPlus from "@lucide/svelte/icons/folder-plus";
  import { shell } from "../app/shell.svelte";
  import { commands } from "../bindings";
</script>

<button class="button" onclick={() => shell.attempt(() => commands.addFolder(null))}>
  <FolderPlus size={14} />Add a folder…
</button>
