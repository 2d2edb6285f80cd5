// Finds formulas, and tells them from money, shell variables and regular expressions.
import type { StateInline } from "markdown-it";
import type { Formula } from "./nodes";

const CLOSERS: Record<string, string> = { "\\(": "\\)", "\\[": "\\]", $$: "$$", $: "$" };
const COMMAND = /\\[a-zA-Z]{2}/;
const TEX_SIGN = /\\[a-zA-Z]|[=^]|_[{\d]/;
const WORD = /(^|\s)([a-z]{3,}|or|to|in|is|of|at|vs)[.,]?(\s|$)|\s[A-Z][a-z]{2,}/;
const NOT_TEX = /[`"\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}，。、]|\*\*/u;
const REGEX = /\\[dwsbDWS](?![a-zA-Z])|\.[*+]|\[\^|\[(a-z|A-Z|0-9)|\\\.|\(\?/;

/** The formula that begins at `start`, if one does. */
export function readFormula(text: string, start: number): Formula | null {
  if (text[start] !== "$" && text[start] !== "\\") return null;
  const pair = text.slice(start, start + 2);
  const opener = pair in CLOSERS ? pair : text.charAt(start);
  const closer = CLOSERS[opener];
  if (!closer) return null;
  const end = findCloser(text, start + opener.length, opener, closer);
  if (end < 0) return null;
  const tex = text.slice(start + opener.length, end);
  const before = text.slice(Math.max(start - 2, 0), start);
  const after = text.slice(end + closer.length, end + closer.length + 3);
  const accepts = opener === "$" ? inDollars : opener === "$$" ? inDoubleDollars : inBrackets;
  if (!tex.trim() || tex.includes("`") || !accepts(tex, before, after, opener)) return null;
  return { tex, source: opener + tex + closer, display: opener === "$$" || opener === "\\[" };
}

/** Gives up at the next opener, so that no text is scanned twice. */
function findCloser(text: string, from: number, opener: string, closer: string): number {
  for (let at = from; at < text.length; at++) {
    if (text.startsWith(closer, at)) return at;
    if (text.startsWith(opener, at) || (opener === "$" && text[at] === "\n")) break;
    if (text[at] === "\\") at++;
  }
  return -1;
}

function isProse(tex: string): boolean {
  if (COMMAND.test(tex)) return false;
  const withoutFunctions = tex.replace(/\b(sin|cos|tan|log|exp|max|min|mod|gcd|det|lim)\b/g, "f");
  return (
    NOT_TEX.test(tex) ||
    (!TEX_SIGN.test(tex) && WORD.test(withoutFunctions.trim()) && /\S\s+\S|^\s/.test(tex))
  );
}

function inDollars(tex: string, before: string, after: string): boolean {
  // `US$5`, `5$`, `$5-$10`, `$HOME/$USER`, `$a${b}`; but `$n$th` and `H$_2$O`.
  const script = /^[_^](\d|\{.*\})$/.test(tex);
  if (!script && /[\w$]$/.test(before)) return false;
  if (!script && /^[\w${]/.test(after) && !/^(th|st|nd|rd|s)\b/.test(after)) return false;
  if (isProse(tex) || tex.includes("\\.")) return false;
  const padded = /^\s/.test(tex);
  if (padded !== /\s$/.test(tex)) return false;
  if (COMMAND.test(tex)) return true;
  // The end of a regular expression, or of an amount such as `5$`.
  if (REGEX.test(tex) || /[\w)}] \d+$/.test(tex)) return false;
  // `5 $ + 10 $`, and a shell's prompts.
  if (padded && (/\d $/.test(before) || /^\s+[-+/,;&|]\s/.test(tex))) return false;
  // `$(pwd)$(date)`, `$?,$!`, `$a.$(b)`, `$5 ($)`.
  if (tex.startsWith("(") && after.startsWith("(")) return false;
  return tex.length === 1 || !/^[?!#@,;:/)]|[(/:;,=]$|[^^][-+]$|\D\.$/.test(tex.trim());
}

/** Not a price rating (`$$ - $$$`), or a shell's process id (`/tmp/a.$$ /tmp/b.$$`). */
function inDoubleDollars(tex: string, before: string, after: string): boolean {
  if (before.endsWith("$") || tex.startsWith("$") || after.startsWith("$")) return false;
  const onOwnLines = /^ *\n/.test(tex) && tex.includes("\n", tex.trimEnd().length);
  if (onOwnLines || TEX_SIGN.test(tex)) return true;
  return !isProse(tex) && /^[-+([|{\s]*[\p{L}\d]/u.test(tex) && !/[./:]\s?$/.test(tex);
}

/** Not a regular expression's brackets, or escaped ones around a citation or a remark. */
function inBrackets(tex: string, before: string, after: string, opener: string): boolean {
  if (COMMAND.test(tex)) return true;
  if (REGEX.test(tex) || /[\\^]$|s\/$/.test(before) || /^\\[\ddws]/.test(after)) return false;
  if (opener === "\\(") return !/^[a-z]{3,}(\\?\|[a-z]+)+$/.test(tex);
  return /^\s/.test(tex) || !/^[\p{L}\d ,]+$/u.test(tex) || /^\p{L}$/u.test(tex);
}

/** The display formula that a line leaves open. It is `alone` if it begins the line. */
export function openDisplay(line: string) {
  let open = null as { opener: string; closer: string; alone: boolean } | null;
  for (const { 0: found, index } of line.matchAll(/`+[^`]*`*|\\.|\$+/g)) {
    if (found === open?.closer) open = null;
    else if (!open && (found === "$$" || found === "\\["))
      open = { opener: found, closer: found === "$$" ? found : "\\]", alone: index === 0 };
  }
  return open;
}

/** The parser's inline rule. */
export function formula(state: StateInline, silent: boolean): boolean {
  const { src, pos, posMax } = state;
  const found = readFormula(src, pos);
  if (found && pos + found.source.length <= posMax) {
    if (!silent) state.push("formula", "", 0).meta = found;
    state.pos += found.source.length;
    return true;
  }
  const length = Math.min(unfinishedLength(src, pos), posMax - pos);
  if (!silent) state.pending += src.slice(pos, pos + length);
  state.pos += length;
  return length > 0;
}

/** How much to keep from the other rules, where an opener begins no formula. */
function unfinishedLength(text: string, start: number): number {
  const opener = text.slice(start, start + 2);
  const closer = CLOSERS[opener];
  if (opener.length < 2 || !closer) return 0;
  // Still being written: only TeX follows, to the paragraph's end.
  const rest = text.slice(start + 2);
  if (rest.includes(opener) || rest.includes(closer) || rest.includes("`")) return 2;
  return /^ *\n/.test(rest) || !isProse(rest) ? 2 + rest.length : 2;
}
