// CommonMark drops a backslash before any punctuation, which damages paths and regular expressions.
// Here one is dropped only where its whole word reads as escaped Markdown.
import type { StateInline } from "markdown-it";

const LONGEST_WORD = 200;
const ESCAPED = [
  /^[*_(~"]*(US)?\\\$\d[\d.,]*[kKMB]?([-–]\\\$\d[\d.,]*)?(\/\w+)?[*_).,;:!?"]*$/, // \$5
  /^(\\\*)+[\p{L}\d][\p{L}\d'-]*(\\\*)*[.,;:!?]?$/u, // \*not
  /^[\p{L}\d][\p{L}\d'-]*(\\\*)+[.,;:!?]?$/u, // bold\*
  /^[*(]*[a-zA-Z\d]*(\\_[a-zA-Z\d]*){2,}[*().,;:]*$/, // max\_new\_tokens
  /^(\\`[^\\]*|[^\\]+\\`[.,]?|\\`[^\\]+\\`[.,]?)$/,
];
/** `\# not a heading`, `1\. not a list`. */
const ESCAPED_MARKER = /^(\\#+\d*|\\[-+*>]|\d+\\\.)$/;

export function backslash(state: StateInline, silent: boolean): boolean {
  const { src, pos, posMax } = state;
  const next = pos + 1 < posMax ? src.charAt(pos + 1) : "";
  if (src[pos] !== "\\") return false;
  const escape = /[-+*_$#>.`]/.test(next) && isEscape(src, pos);
  // A backslash that stays still disarms these; `**C:\Users\**` and `[C:\](…)` must close.
  const taken = escape || /[\\$[]/.test(next) ? next : "";
  if (!silent) state.pending += (escape ? "" : "\\") + taken;
  state.pos += 1 + taken.length;
  return true;
}

function isEscape(text: string, at: number): boolean {
  let [start, end] = [at, at];
  while (end - start < LONGEST_WORD && /\S/.test(text.charAt(start - 1))) start--;
  while (end - start < LONGEST_WORD && /\S/.test(text.charAt(end))) end++;
  if (end - start >= LONGEST_WORD) return false;
  const word = text.slice(start, end);
  if ((start === 0 || text[start - 1] === "\n") && ESCAPED_MARKER.test(word)) return true;
  // `bold\*` ends what `\*not` began; alone, it is a folder's glob.
  const earlier = text.slice(Math.max(start - LONGEST_WORD, 0), start);
  if (/^[^\\]+\\\*/.test(word) && !/(^|\s)\\\*/.test(earlier)) return false;
  return ESCAPED.some((pattern) => pattern.test(word));
}
