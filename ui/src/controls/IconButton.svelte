<script lang="ts">
  import type { Component } from "svelte";

  type Props = {
    Icon: Component<{ size: number }>;
    label: string;
    size?: number;
    testid?: string;
    disabled?: boolean;
    onclick: () => void;
  };
  let { Icon, label, size = 16, testid, disabled, onclick }: Props = $props();
</script>

<button
  class="icon-button"
  type="button"
  aria-label={label}
  title={label}
  data-testid={testid}
  {disabled}
  {onclick}><Icon {size} /></button
>
