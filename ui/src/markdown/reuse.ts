import type { Node } from "./nodes";

/** Keeps the old object for each block that has not changed, so that Svelte skips it. */
export function reuse(old: Node[], fresh: Node[]): Node[] {
  return fresh.map((node, index) => {
    const before = old[index];
    return before && JSON.stringify(before) === JSON.stringify(node) ? before : node;
  });
}
