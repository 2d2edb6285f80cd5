<script lang="ts">
  import type { Token } from "marked";
  import CodeBlock from "./CodeBlock.svelte";
  import Link from "./Link.svelte";
  import Self from "./Tokens.svelte";
  import { isWebAddress, known, withoutEntities } from "./parse";

  const DEEPEST = 24;
  let { tokens, depth = 0 }: { tokens: Token[]; depth?: number } = $props();
</script>

{#snippet inner(tokens: Token[])}<Self {tokens} depth={depth + 1} />{/snippet}

{#each known(tokens) as token, index (index)}
  {#if depth > DEEPEST}
    {token.raw}
  {:else if token.type === "paragraph"}
    <p>{@render inner(token.tokens)}</p>
  {:else if token.type === "heading"}
    <svelte:element this={`h${Math.min(token.depth + 1, 6)}`}
      >{@render inner(token.tokens)}</svelte:element
    >
  {:else if token.type === "strong" || token.type === "em" || token.type === "del" || token.type === "blockquote"}
    <svelte:element this={token.type}>{@render inner(token.tokens)}</svelte:element>
  {:else if token.type === "list"}
    <svelte:element
      this={token.ordered ? "ol" : "ul"}
      start={token.start === "" ? undefined : token.start}
    >
      {#each token.items as item, index (index)}<li>{@render inner(item.tokens)}</li>{/each}
    </svelte:element>
  {:else if token.type === "table"}
    <table>
      <thead>
        <tr
          >{#each token.header as cell, index (index)}<th class={cell.align}
              >{@render inner(cell.tokens)}</th
            >{/each}</tr
        >
      </thead>
      <tbody>
        {#each token.rows as row, index (index)}
          <tr
            >{#each row as cell, index (index)}<td class={cell.align}
                >{@render inner(cell.tokens)}</td
              >{/each}</tr
          >
        {/each}
      </tbody>
    </table>
  {:else if token.type === "code"}
    <CodeBlock code={token.text} language={token.lang?.split(/\s/)[0] ?? ""} />
  {:else if token.type === "codespan"}
    <code>{token.text}</code>
  {:else if token.type === "link" && isWebAddress(token.href)}
    <Link address={token.href}>{@render inner(token.tokens)}</Link>
  {:else if token.type === "image" && isWebAddress(token.href)}
    <Link address={token.href}>Image: {token.text || token.href}</Link>
  {:else if token.type === "text" && token.tokens}
    {@render inner(token.tokens)}
  {:else if token.type === "text" || token.type === "escape"}
    {withoutEntities(token.text)}
  {:else if token.type === "br" || token.type === "hr"}
    <svelte:element this={token.type} />
  {:else if token.type === "html" && token.block}
    <p>{token.raw.trimEnd()}</p>
  {:else if token.type !== "space" && token.type !== "def"}
    {token.raw}
  {/if}
{/each}
