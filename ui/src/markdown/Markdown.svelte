<!-- A model's text. It becomes elements by way of a tree of nodes, and is never read as HTML. -->
<script lang="ts">
  import Square from "@lucide/svelte/icons/square";
  import SquareCheck from "@lucide/svelte/icons/square-check";
  import CodeBlock from "./CodeBlock.svelte";
  import Formula from "./Formula.svelte";
  import Link from "./Link.svelte";
  import "./markdown.css";
  import type { Node } from "./nodes";
  import { parse } from "./parse";
  import { reuse } from "./reuse";
  import { focusableIfWide } from "./scrolling";

  let { text }: { text: string } = $props();
  let shown: Node[] = [];
  const nodes = $derived.by(() => (shown = reuse(shown, parse(text))));
</script>

{#snippet show(nodes: Node[])}
  {#each nodes as node, index (index)}
    {#if typeof node === "string"}
      {node}
    {:else if node.type === "element"}
      <svelte:element this={node.tag} class={node.classes}
        >{@render show(node.children)}</svelte:element
      >
    {:else if node.type === "item"}
      <li data-marker={node.marker}>{@render show(node.children)}</li>
    {:else if node.type === "formula"}
      <Formula tex={node.tex} source={node.source} display={node.display} />
    {:else if node.type === "code"}
      <CodeBlock code={node.code} language={node.language} />
    {:else if node.type === "link"}
      <Link address={node.address}>{@render show(node.children)}</Link>
    {:else if node.type === "table"}
      <div class="sideways" role="group" aria-label="Table" {@attach focusableIfWide}>
        <table>{@render show(node.children)}</table>
      </div>
    {:else if node.type === "task"}
      <span class="task" role="img" aria-label={node.done ? "Done" : "Not done"}
        >{#if node.done}<SquareCheck size={15} />{:else}<Square size={15} />{/if}</span
      >{@render show(node.children)}
    {:else}
      <hr />
    {/if}
  {/each}
{/snippet}

<div class="markdown">{@render show(nodes)}</div>
