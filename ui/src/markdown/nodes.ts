/** What a reply is parsed into. A string is text, and is shown as it is. */
export type Node =
  | string
  | { type: "element"; tag: string; classes?: string; bullet?: string; children: Node[] }
  | { type: "item"; marker: string | null; children: Node[] }
  | { type: "table"; children: Node[] }
  | { type: "link"; address: string; children: Node[] }
  | { type: "task"; done: boolean; children: Node[] }
  | { type: "rule" }
  | { type: "code"; code: string; language: string }
  | ({ type: "formula" } & Formula);

/** `source` is the TeX with its delimiters, which is shown until, or unless, it is typeset. */
export type Formula = { tex: string; source: string; display: boolean };

/** Joins neighbouring text, which keeps the page small. */
export function append(nodes: Node[], node: Node): void {
  const last = nodes.at(-1);
  if (typeof node === "string" && typeof last === "string") nodes[nodes.length - 1] = last + node;
  else if (node !== "") nodes.push(node);
}
