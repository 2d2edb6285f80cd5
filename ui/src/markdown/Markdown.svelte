<!-- A model's text. It becomes elements by way of tokens, and is never read as HTML. -->
<script lang="ts">
  import Tokens from "./Tokens.svelte";
  import "./markdown.css";
  import { parse } from "./parse";

  let { text }: { text: string } = $props();
  const tokens = $derived(parse(text));
</script>

<div class="markdown">
  {#if tokens}<Tokens {tokens} />{:else}<p>{text}</p>{/if}
</div>
