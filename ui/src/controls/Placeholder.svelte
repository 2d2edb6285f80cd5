<!-- Fills a pane that has nothing else to show. -->
<script lang="ts">
  import type { Component, Snippet } from "svelte";

  type Props = {
    Icon: Component<{ size: number; strokeWidth: number; color: string }>;
    title: string;
    text?: string;
    children?: Snippet;
  };
  let { Icon, title, text, children }: Props = $props();
</script>

<div class="scroller pane">
  <div class="content">
    <Icon size={40} strokeWidth={1.25} color="var(--faint)" />
    <h2>{title}</h2>
    {#if text}<p>{text}</p>{/if}
    {#if children}<div class="extra">{@render children()}</div>{/if}
  </div>
</div>

<style>
  .pane {
    display: flex;
    padding: 20px;
  }
  .content {
    display: flex;
    flex-direction: column;
    align-items: center;
    gap: 6px;
    width: min(100%, 400px);
    margin: auto;
    text-align: center;
    overflow-wrap: anywhere;
  }
  h2 {
    margin-top: 4px;
    font-size: 17px;
  }
  p {
    color: var(--muted);
  }
  .extra {
    width: 100%;
    margin-top: 12px;
  }
</style>
