<!-- Shows the source until it is typeset, and for good if it cannot be. -->
<script lang="ts">
  import type { Formula } from "./nodes";
  import { whenReady } from "./queue";
  import { focusableIfWide } from "./scrolling";

  let props: Formula = $props();
  // Derived, so that a formula is not typeset again when the paragraph around it grows.
  const tex = $derived(props.tex);
  const display = $derived(props.display);
  let typeset = $state.raw<Element | null>(null);

  $effect(() => {
    const formula = [tex, display] as const;
    typeset = null;
    return whenReady(({ toElement }) => (typeset = toElement(...formula)));
  });

  function fill(box: Element) {
    box.replaceChildren(typeset ?? "");
    return focusableIfWide(box);
  }
</script>

{#if typeset}<span class={["formula sideways", { display }]} {@attach fill}></span>{:else}<span
    class={["tex", { display }]}>{props.source}</span
  >{/if}
