<!-- A command for the terminal, with a button that copies it. -->
<script lang="ts">
  import CopyButton from "../controls/CopyButton.svelte";

  type Props = {
    text: string;
    /** Stands in for a text that holds a secret. */
    shown?: string;
    label: string;
    testid: string;
  };
  let { text, shown, label, testid }: Props = $props();
</script>

<div class="command">
  <pre class="code selectable grow" data-testid={testid}>{shown ?? text}</pre>
  <CopyButton {text} {label} testid="copy-{testid}" />
</div>

<style>
  .command {
    display: flex;
    gap: 8px;
    padding: 3px 3px 3px 10px;
    border: 1px solid var(--line);
    border-radius: 7px;
    background: var(--field);
  }
  pre {
    padding: 4px 0;
    line-height: 18px;
    white-space: pre-wrap;
  }
</style>
