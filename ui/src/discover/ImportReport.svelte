<script lang="ts">
  import type { Imported } from "../bindings";
  import { counted } from "../format";

  let { imported }: { imported: Imported } = $props();
</script>

<div class="stack selectable" role="status" data-testid="imported">
  Imported {counted(imported.settings, "setting")} of {counted(imported.models, "model")}.
  {#each imported.skipped as text, index (index)}<p class="caption">{text}</p>{/each}
</div>
