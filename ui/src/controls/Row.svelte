<!-- One line of a Group: a label on the left, and a value or a control on the right. -->
<script lang="ts">
  import type { Snippet } from "svelte";

  type Props = {
    label: string;
    hint?: string;
    problem?: string;
    value?: string;
    /** The id of the input that the label names. */
    control?: string;
    children?: Snippet;
  };
  let { label, hint, problem, value, control, children }: Props = $props();
</script>

<div class="row">
  <div class="text">
    {#if control}<label for={control}>{label}</label>{:else}{label}{/if}
    {#if problem}
      <p class="caption danger">{problem}</p>
    {:else if hint}
      <p class="caption">{hint}</p>
    {/if}
  </div>
  {#if value}<span class="value selectable">{value}</span>{/if}
  {@render children?.()}
</div>

<style>
  .row {
    display: flex;
    flex-wrap: wrap;
    align-items: center;
    gap: 6px 12px;
    min-height: 38px;
    padding: 8px 0;
  }
  .text {
    flex: 1 1 120px;
    overflow-wrap: anywhere;
  }
  .value {
    color: var(--muted);
  }
</style>
