import type { StateBlock } from "markdown-it";

/** A line without its indent and the markers of the quotes and lists that it is in. */
export function lineAt(state: StateBlock, line: number): string {
  return state.src.slice((state.bMarks[line] ?? 0) + (state.tShift[line] ?? 0), state.eMarks[line]);
}

/** Negative for a line that is outside the current list item or quote. */
export function indentAt(state: StateBlock, line: number): number {
  return (state.sCount[line] ?? 0) - state.blkIndent;
}

/** Whether a line begins a block that ends one of the given kind. */
export function interrupts(state: StateBlock, kind: string, line: number, end: number): boolean {
  const parent = state.parentType;
  state.parentType = kind;
  const found = state.md.block.ruler.getRules(kind).some((rule) => rule(state, line, end, true));
  state.parentType = parent;
  return found;
}

/** Adds an element whose text is parsed later, as inline Markdown. */
export function pushText(state: StateBlock, name: string, tag: string, text: string) {
  const open = state.push(`${name}_open`, tag, 1);
  Object.assign(state.push("inline", "", 0), { content: text, children: [] });
  state.push(`${name}_close`, tag, -1);
  return open;
}
