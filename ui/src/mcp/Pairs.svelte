<!-- Environment variables or headers. Their values are often secrets, so only the one being edited shows. -->
<script lang="ts">
  import Minus from "@lucide/svelte/icons/minus";
  import type { McpPair } from "../bindings";
  import IconButton from "../controls/IconButton.svelte";

  type Props = { pairs: McpPair[]; noun: string; example: McpPair };
  let { pairs = $bindable(), noun, example }: Props = $props();
  let revealed = $state<number | null>(null);
</script>

<div class="stack">
  {#each pairs as pair, index (pair)}
    <div class="inline">
      <input
        class="field grow"
        aria-label="{noun} name"
        placeholder={example.name}
        data-testid="mcp-pair-name"
        bind:value={pair.name}
      />
      <input
        class="field grow"
        type={revealed === index ? "text" : "password"}
        aria-label="{noun} value"
        placeholder={example.value}
        autocomplete="off"
        data-testid="mcp-pair-value"
        onfocus={() => (revealed = index)}
        onblur={() => (revealed = null)}
        bind:value={pair.value}
      />
      <IconButton
        Icon={Minus}
        size={14}
        label="Remove {pair.name || noun}"
        onclick={() => pairs.splice(index, 1)}
      />
    </div>
  {/each}
  <div>
    <button
      class="button"
      type="button"
      data-testid="mcp-add-pair"
      onclick={() => pairs.push({ name: "", value: "" })}>Add {noun}</button
    >
  </div>
</div>
