// Where a paragraph begins and ends.
import type { StateBlock } from "markdown-it";
import { indentAt, interrupts, lineAt, pushText } from "./lines";
import { openDisplay } from "./maths";

/** The library drops whatever is nested 100 deep. A quote is one level, and a list two. */
const DEEPEST = 24;
/** `>= 5`, `>>> print(1)`, `>out.txt`, and an answer that is only `42.` or a sign. */
const NOT_A_MARKER = /^(>(?!>?(\s|$)|\*\*|["“])|(\d+[.)]|[-+*]|#+|>+)\s*$)/;
const FENCE = /^(```|~~~)/;

/** Runs before the other block rules, to keep from them a line that only looks like theirs. */
export function plainLine(state: StateBlock, start: number, end: number): boolean {
  const plain = indentAt(state, start) < 4 && NOT_A_MARKER.test(lineAt(state, start));
  // A quote may begin with an empty line.
  const quote = lineAt(state, start).trim() === ">" && /^>/.test(lineAt(state, start + 1));
  return (state.level >= DEEPEST || (plain && !quote)) && paragraph(state, start, end);
}

/** As in CommonMark, except that no line of a display formula can begin another block. */
export function paragraph(state: StateBlock, start: number, end: number): boolean {
  let next = afterFormulas(state, start, end);
  const underlined = next === start + 1 && next < end && /^={3,}\s*$/.test(lineAt(state, next));
  if (underlined && indentAt(state, next) >= 0) {
    pushText(state, "heading", "h1", lineAt(state, start).trim());
    state.line = next + 1;
    return true;
  }
  while (next < end && continues(state, next, end)) next = afterFormulas(state, next, end);
  pushText(state, "paragraph", "p", state.getLines(start, next, state.blkIndent, false).trim());
  state.line = next;
  return true;
}

function continues(state: StateBlock, line: number, end: number): boolean {
  if (state.isEmpty(line)) return false;
  const indent = indentAt(state, line);
  // A quote marks with a negative count the lines that it has already found to continue it.
  if (indent > 3 || (state.sCount[line] ?? 0) < 0) return true;
  if (indent >= 0 && NOT_A_MARKER.test(lineAt(state, line))) return true;
  return !interrupts(state, "paragraph", line, end);
}

/** The line after this one, or after the display formulas that it opens. */
function afterFormulas(state: StateBlock, line: number, end: number): number {
  let open = openDisplay(lineAt(state, line));
  while (open) {
    const { opener, closer, alone } = open;
    let blank = 0;
    let last = line + 1;
    let closed = -1;
    for (; last < end; last++) {
      const text = lineAt(state, last);
      if (!text) blank ||= last;
      else if (FENCE.test(text) || (!alone && (blank || indentAt(state, last) < 0))) break;
      else if ((closed = text.indexOf(closer)) >= 0 || text.startsWith(opener)) break;
      else if (!alone && text.includes(opener)) break;
    }
    // An unfinished formula reaches to the next empty line, so that its signs stay signs.
    if (closed < 0) return alone || last === end ? blank || last : line + 1;
    line = last;
    open = openDisplay(lineAt(state, line).slice(closed + closer.length));
  }
  return line + 1;
}
