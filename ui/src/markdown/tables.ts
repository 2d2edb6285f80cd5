// GitHub's tables, except that no cell is dropped, and a bar in code or a formula divides none.
import type { StateBlock } from "markdown-it";
import { indentAt, interrupts, lineAt, pushText } from "./lines";
import { readFormula } from "./maths";

/** Short rows are filled with empty cells up to this many, which bounds a table's size. */
const MOST_PADDED_COLUMNS = 32;
const SHORTEST_WORDY_CELL = 50;

export function table(state: StateBlock, start: number, end: number, silent: boolean): boolean {
  const inside = (line: number) =>
    line < end && indentAt(state, line) >= 0 && indentAt(state, line) < 4;
  if (!inside(start) || !inside(start + 1)) return false;
  const [header, rule] = [lineAt(state, start), lineAt(state, start + 1)];
  if (!header.includes("|") || !rule.includes("|") || /[^-:|\s]|^-\s/.test(rule)) return false;
  const columns = cells(rule, 0);
  if (!columns.length || !columns.every((column) => /^:?-+:?$/.test(column))) return false;
  if (silent) return true;

  const pushRow = (line: string, tag: string) => {
    const row = cells(line, columns.length);
    while (row.length < Math.min(columns.length, MOST_PADDED_COLUMNS)) row.push("");
    state.push("tr_open", "tr", 1);
    row.forEach((cell, index) => {
      const wordy = cell.length >= SHORTEST_WORDY_CELL ? "wordy" : "";
      pushText(state, "cell", tag, cell).info = `${align(columns[index])} ${wordy}`.trim();
    });
    state.push("tr_close", "tr", -1);
  };
  state.push("table_open", "table", 1);
  state.push("thead_open", "thead", 1);
  pushRow(header, "th");
  state.push("thead_close", "thead", -1);
  state.push("tbody_open", "tbody", 1);
  let line = start + 2;
  for (; inside(line) && lineAt(state, line).includes("|"); line++) {
    if (interrupts(state, "blockquote", line, end)) break;
    pushRow(lineAt(state, line), "td");
  }
  state.push("tbody_close", "tbody", -1);
  state.push("table_close", "table", -1);
  state.line = line;
  return true;
}

function align(column = ""): string {
  if (!column.endsWith(":")) return "";
  return column.startsWith(":") ? "center" : "right";
}

/** A row that has its columns when cut at every bar is cut so: `| $ | $ |` holds no formula. */
function cells(line: string, columns: number): string[] {
  const simple = split(line.trim(), () => 0);
  return simple.length <= columns ? simple : split(line.trim(), spanLength);
}

function split(line: string, skip: typeof spanLength): string[] {
  const found: string[] = [];
  let from = line.startsWith("|") ? 1 : 0;
  for (let at = from; at < line.length; at += skip(line, at) || 1) {
    if (line[at] !== "|" || line[at - 1] === "\\") continue;
    found.push(line.slice(from, at).trim());
    from = at + 1;
  }
  if (from < line.length) found.push(line.slice(from).trim());
  return found;
}

/** The length of the code or formula that begins here, or 0. */
function spanLength(line: string, at: number): number {
  if (line[at] === "`") return Math.max(line.indexOf("`", at + 1) + 1 - at, 0);
  return readFormula(line, at)?.source.length ?? 0;
}
