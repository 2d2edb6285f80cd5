<script lang="ts">
  import Info from "@lucide/svelte/icons/info";
  import TriangleAlert from "@lucide/svelte/icons/triangle-alert";
  import X from "@lucide/svelte/icons/x";
  import type { Snippet } from "svelte";

  type Props = {
    text: string;
    tone?: "info" | "warning" | "problem";
    testid?: string;
    ondismiss?: () => void;
    /** The buttons that fix the problem. */
    children?: Snippet;
  };
  let { text, tone = "info", testid, ondismiss, children }: Props = $props();
</script>

<div class="banner {tone}" role={tone === "problem" ? "alert" : "status"} data-testid={testid}>
  {#if tone === "problem"}
    <TriangleAlert size={16} color="var(--danger)" />
  {:else if tone === "warning"}
    <TriangleAlert size={16} color="var(--warning)" />
  {:else}
    <Info size={16} color="var(--accent)" />
  {/if}
  <div class="grow">
    <p class="selectable">{text}</p>
    {#if children}<div class="inline actions">{@render children()}</div>{/if}
  </div>
  {#if ondismiss}
    <button class="icon-button" aria-label="Dismiss" onclick={ondismiss}><X size={14} /></button>
  {/if}
</div>

<style>
  .banner {
    display: flex;
    gap: 10px;
    padding: 10px 12px;
    border-radius: 8px;
    background: var(--accent-soft);
    line-height: 17px;
  }
  .warning {
    background: var(--warning-soft);
  }
  .problem {
    background: var(--danger-soft);
  }
  p {
    overflow-wrap: anywhere;
  }
  .actions {
    flex-wrap: wrap;
    margin-top: 10px;
  }
  button {
    margin: -5px -6px -5px 0;
  }
</style>
