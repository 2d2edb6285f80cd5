// Bold, italic and struck text. CommonMark's rules take the stars out of `2*3*4` and leave them in
// `**注意：**这里`, so these replace them. Where there is doubt, the characters stay.
import type { StateInline } from "markdown-it";
import { append, type Node } from "./nodes";

/** A run of `*`, `_` or `~`, by its place in the paragraph's source. */
export type Run = { type: "run"; start: number; end: number };

const MOST_OPEN = 8;
/** Scripts that put no space between words, or between a word and its particle. */
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{sc=Hangul}\p{sc=Thai}]/u;
const isUnspaced = (char: string) => /\p{L}/u.test(char) && UNSPACED.test(char);
const isWordy = (char: string) => /[\p{L}\p{N}]/u.test(char) && !isUnspaced(char);

/** The parser's inline rule. It only marks the run; `emphasise` pairs the runs. */
export function delimiterRun(state: StateInline, silent: boolean): boolean {
  const start = state.pos;
  const mark = state.src.charAt(start);
  if (!"*_~".includes(mark)) return false;
  while (state.pos < state.posMax && state.src[state.pos] === mark) state.pos++;
  if (!silent) state.push("run", "", 0).meta = { type: "run", start, end: state.pos } satisfies Run;
  return true;
}

/** Turns pairs of runs into elements, and every other run into text. */
export function emphasise(items: (Node | Run)[], source: string): Node[] {
  const nodes: Node[] = [];
  // Each opener is text at `nodes[index]` until it is closed.
  const open: { run: Run; index: number }[] = [];
  for (const item of items) {
    if (typeof item === "string" || item.type !== "run") {
      nodes.push(item);
      continue;
    }
    const run = { ...item };
    while (run.start < run.end && closes(source, item)) {
      const at = open.findLastIndex((opener) => fits(source, opener.run, run));
      // Three marks close a shorter opener only if the rest of them close another: not `f***`.
      const rest = length(run) - length(open[at]?.run ?? run);
      if (rest > 0 && !open.slice(0, at).some((outer) => length(outer.run) === rest)) break;
      const [opener] = at < 0 ? [] : open.splice(at);
      if (!opener || !isEmphasis(source, opener.run, item)) break;
      const width = Math.min(length(opener.run), length(run));
      let children = joined(nodes.splice(opener.index + 1));
      for (const tag of tags(source.charAt(run.start), width))
        children = [{ type: "element", tag, children }];
      opener.run.end -= width;
      run.start += width;
      nodes[opener.index] = source.slice(opener.run.start, opener.run.end);
      nodes.push(...children);
      if (length(opener.run)) open.push(opener);
    }
    if (run.start === item.start && opens(source, run)) open.push({ run, index: nodes.length });
    if (open.length > MOST_OPEN) open.shift();
    nodes.push(source.slice(run.start, run.end));
  }
  return joined(nodes);
}

const length = (run: Run) => run.end - run.start;

function joined(nodes: Node[]): Node[] {
  const all: Node[] = [];
  for (const node of nodes) append(all, node);
  return all;
}

function tags(mark: string, width: number): string[] {
  if (mark === "~") return ["del"];
  return width === 3 ? ["strong", "em"] : [width === 2 ? "strong" : "em"];
}

function fits(source: string, opener: Run, closer: Run): boolean {
  const widths = [length(opener), length(closer)];
  return (
    source[opener.start] === source[closer.start] && (widths[0] === widths[1] || widths.includes(3))
  );
}

/** The paragraph's edges count as line breaks. */
function around(source: string, { start, end }: Run) {
  return {
    marks: source.slice(start, end),
    before: source[start - 1] ?? "\n",
    after: source[end] ?? "\n",
  };
}

const isMarker = (marks: string) => /^(\*{1,3}|_{1,3}|~~)$/.test(marks);

function opens(source: string, run: Run): boolean {
  const { marks, before, after } = around(source, run);
  if (!isMarker(marks) || /[\s,;)\]}]/.test(after) || before === "\\") return false;
  // `"*"` names the character, and `src/**/a` is a glob.
  if (before === after && /["'/]/.test(before)) return false;
  if (marks.startsWith("**") || marks === "~~")
    return isUnspaced(after) || !(isWordy(before) || /[)\]}]/.test(before));
  if (/[/\\=?:|]/.test(after) || (after === "." && source[run.end + 1] !== ".")) return false;
  return /[\s([{"':>*_~-]/.test(before) || (before > "\x7f" && !isWordy(before));
}

function closes(source: string, run: Run): boolean {
  const { marks, before, after } = around(source, run);
  if (!isMarker(marks) || /[\s([{]/.test(before)) return false;
  // `src/**/a`, `**/*.ts`, and a quoted `"*"`.
  if (before === "/" && (after === "/" || marks === "*")) return false;
  if (before === after && /["']/.test(before)) return false;
  if (marks.startsWith("**") || marks === "~~")
    return !/\d/.test(after) || isUnspaced(before) || /[:：。，]/.test(before);
  // `a*b`, `a*(b)`, `test_*`, `test*.py`, `src/*`.
  const following = source.slice(run.end, run.end + 2);
  if (isWordy(after) || /^([(/]|\.\w)/.test(following) || /[/\\=]/.test(before)) return false;
  return before !== "_" || marks !== "*";
}

/** What can only be judged with both ends and the text between them in view. */
function isEmphasis(source: string, opener: Run, closer: Run): boolean {
  const { marks, before } = around(source, opener);
  const { after } = around(source, closer);
  const text = source.slice(opener.end, closer.start);
  const spaced = /\s/.test(text);
  // `*args` and `**kwargs` begin nothing.
  if (/^(kw)?args\b[^:]/.test(text) && marks.startsWith("*")) return false;
  // Unpacking: `f(a, **rest)`, `{**a, **b}`.
  const lead = source.slice(Math.max(opener.start - 2, 0), opener.start);
  if (/([({]|, )$/.test(lead) && /^[a-z_]\w*([)}]|, \*)/.test(text)) return false;
  if (marks.startsWith("_")) {
    // `__init__`, `_private_name_`, `_a.b, c_`.
    if (marks === "_" ? text.includes("_") : /^[\w.]+$/.test(text)) return false;
    if (/^[a-z\d]+[_.(]\w/.test(text)) return false;
  }
  if (marks.length > 1) {
    // `**/build/**`, `**/*.js, src/**`, and `**a, b**c`.
    if (/^\/(\*|.*\/$)/s.test(text)) return false;
    return !(spaced && isWordy(after) && isWordy(source.charAt(closer.start - 1)));
  }
  // Only a verse is italic over several lines.
  if (text.includes("\n") && !(/\s/.test(before) && /\s/.test(after))) return false;
  // `长*宽*高`, `(*p)*`, `int *p, char* q`.
  if (isUnspaced(before) && (isUnspaced(after) || (spaced && isUnspaced(text.charAt(0)))))
    return false;
  if (text.split("(").length !== text.split(")").length) return false;
  return !/[,;] (const )?(char|int|void|float|double|long)$/.test(text);
}
