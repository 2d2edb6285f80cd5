<script lang="ts">
  import Search from "@lucide/svelte/icons/search";

  type Props = { value: string; label: string; testid: string };
  let { value = $bindable(), label, testid }: Props = $props();
</script>

<div>
  <Search size={13} color="var(--muted)" />
  <input
    class="field"
    type="text"
    role="searchbox"
    aria-label={label}
    placeholder={label}
    spellcheck="false"
    autocapitalize="off"
    autocomplete="off"
    data-testid={testid}
    bind:value
  />
</div>

<style>
  div {
    position: relative;
    display: flex;
    align-items: center;
    min-width: 0;
  }
  div > :global(svg) {
    position: absolute;
    left: 8px;
  }
  input {
    width: 100%;
    padding-left: 26px;
  }
</style>
