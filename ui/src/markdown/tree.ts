// Turns the parser's flat list of tokens into nodes.
import type { Token } from "markdown-it";
import { emphasise, type Run } from "./emphasis";
import { append, type Formula, type Node } from "./nodes";

/** A formula is about a hundred elements, so further ones in a reply stay as they were written. */
const MOST_FORMULAS = 1000;

type Context = { formulas: number; inCell: boolean };

export function toTree(tokens: Token[]): Node[] {
  const context = { formulas: 0, inCell: false };
  let at = 0;

  function blocks(parent?: Token): Node[] {
    const nodes: Node[] = [];
    for (let token = tokens[at++]; token && token.nesting >= 0; token = tokens[at++]) {
      if (token.type === "inline") {
        context.inCell = parent?.type === "cell_open";
        const inItem = tokens[at - 3]?.type === "list_item_open";
        const children = inlines(token, context);
        for (const node of inItem ? asTask(children, token.content) : children) nodes.push(node);
      } else if (token.nesting > 0) nodes.push(container(token, blocks(token)));
      else if (token.type === "hr") nodes.push({ type: "rule" });
      else
        nodes.push({
          type: "code",
          code: token.content.replace(/\n$/, ""),
          language: token.info.trim(),
        });
    }
    return keepSigns(nodes);
  }
  return blocks();
}

function container(token: Token, children: Node[]): Node {
  switch (token.type) {
    case "table_open":
      return { type: "table", children };
    case "list_item_open": {
      const bullet = token.markup === "-" || token.markup === "*";
      return { type: "item", marker: bullet ? null : token.info + token.markup, children };
    }
    case "heading_open":
      // The screen's own title is its only first-level heading.
      return { type: "element", tag: `h${Math.min(Number(token.tag[1]) + 1, 6)}`, children };
    case "bullet_list_open":
      return { type: "element", tag: "ul", bullet: token.markup, children };
    default:
      return { type: "element", tag: token.tag, classes: token.info || undefined, children };
  }
}

/** Next to lines that begin with `+`, a `-` is a sign too: a sum, a diff, or pros and cons. */
function keepSigns(nodes: Node[]): Node[] {
  const list = (node?: Node) => (typeof node === "object" && node.type === "element" ? node : null);
  nodes.forEach((node, index) => {
    const minus = list(node);
    if (minus?.bullet !== "-") return;
    if (list(nodes[index - 1])?.bullet !== "+" && list(nodes[index + 1])?.bullet !== "+") return;
    for (const item of minus.children)
      if (typeof item === "object" && item.type === "item") item.marker = "-";
  });
  return nodes;
}

function asTask(nodes: Node[], source: string): Node[] {
  const [first, ...rest] = nodes;
  if (typeof first !== "string" || !/^\[[ xX]\] /.test(source)) return nodes;
  return [{ type: "task", done: source[1] !== " ", children: [first.slice(4), ...rest] }];
}

function inlines({ children, content }: Token, context: Context): Node[] {
  const tokens = children ?? [];
  let at = 0;

  function siblings(): Node[] {
    const items: (Node | Run)[] = [];
    for (let token = tokens[at++]; token && token.nesting >= 0; token = tokens[at++]) {
      if (token.type === "link_open") {
        const [address, label] = [String(token.attrGet("href")), siblings()];
        // The library takes `handlers[name]()` for a link to nowhere.
        if (!address) items.push("[", ...label, "]()");
        else items.push({ type: "link", address, children: label.length ? label : [address] });
      } else items.push(leaf(token, context));
    }
    const nodes = emphasise(context.inCell ? items.flatMap(cellText) : items, content);
    return withoutBreaksAroundDisplays(nodes);
  }
  return siblings();
}

function leaf(token: Token, context: Context): Node | Run {
  switch (token.type) {
    case "run":
      return token.meta as Run;
    case "formula": {
      const formula = token.meta as Formula;
      return ++context.formulas > MOST_FORMULAS ? formula.source : { type: "formula", ...formula };
    }
    case "code_inline": {
      const code = context.inCell ? token.content.replaceAll("\\|", "|") : token.content;
      return { type: "element", tag: "code", children: [code] };
    }
    case "image": {
      const address = String(token.attrGet("src"));
      if (!address) return `![${token.content}]()`;
      return { type: "link", address, children: [`Image: ${token.content || address}`] };
    }
    default:
      return token.content;
  }
}

/** A cell has no other way to hold a bar or a line break. */
function cellText(item: Node | Run): (Node | Run)[] {
  if (typeof item !== "string") return [item];
  return [item.replaceAll("\\|", "|").replace(/<br ?\/?>/gi, "\n")];
}

/** A display formula has a line of its own already. */
function withoutBreaksAroundDisplays(nodes: Node[]): Node[] {
  const isDisplay = (node?: Node) =>
    typeof node === "object" && node.type === "formula" && node.display;
  const kept: Node[] = [];
  nodes.forEach((node, index) => {
    if (typeof node === "string" && isDisplay(nodes[index - 1])) node = node.trimStart();
    if (typeof node === "string" && isDisplay(nodes[index + 1])) node = node.trimEnd();
    append(kept, node);
  });
  return kept;
}
