// KaTeX, within limits and within the content security policy.
import katex, { type KatexOptions } from "katex";
import "katex/dist/katex.css";

const LONGEST_TEX = 4000;
const MOST_ELEMENTS = 10_000;
const LARGEST_EM = 100;
/** Macros can double their output at every step; the rest are internal, or write to the console. */
const REFUSED =
  /\\([gex]?def|let|futurelet|global|(re|)newcommand|providecommand|(err)?message|show)(?![a-zA-Z])|\\[a-zA-Z]*@/;
/** KaTeX makes as many columns as `alignat` asks for, so its name and count must be plain to see. */
const MANY_COLUMNS = /\\begin(?!\s*\{[a-zA-Z]+\*?\})|\\begin\s*\{align\w*at\*?\}(?!\s*\{\d\d?\})/;

/** The part of KaTeX's tree that is used here. Its published types leave the tree out. */
type Tree = {
  children?: Tree[];
  attributes?: Record<string, string>;
  height?: number;
  depth?: number;
  toNode(): Element;
};
const { __renderToDomTree: toTree } = katex as unknown as {
  __renderToDomTree(tex: string, options: KatexOptions): Tree;
};

/** Null for TeX that does not parse, or is beyond the limits. */
export function layOut(tex: string, display: boolean): Tree | null {
  if (tex.length > LONGEST_TEX || REFUSED.test(tex) || MANY_COLUMNS.test(tex)) return null;
  try {
    // A model means per cent by `%`, and TeX would drop the rest of the line.
    const tree = toTree(
      tex.replace(/\\.|%/gs, (found) => (found === "%" ? "\\%" : found)),
      {
        displayMode: display,
        strict: "ignore",
        maxSize: LARGEST_EM,
        maxExpand: 1000,
        // Asked about links, images and HTML. Answering no would drop their arguments.
        trust: () => {
          throw new Error("not maths");
        },
      },
    );
    return prepare(tree) ? tree : null;
  } catch {
    return null;
  }
}

/** Sets aside the `style` attributes, which the policy forbids. False if the tree is too large. */
function prepare(tree: Tree): boolean {
  const nodes = [tree];
  for (const { attributes, children = [], height = 0, depth = 0 } of nodes) {
    if (nodes.length + children.length > MOST_ELEMENTS) return false;
    if (Math.max(height, depth) > LARGEST_EM) return false;
    if (attributes?.style) {
      attributes["data-style"] = attributes.style;
      delete attributes.style;
    }
    nodes.push(...children);
  }
  return true;
}

export function toElement(tex: string, display: boolean): Element | null {
  const element = layOut(tex, display)?.toNode() ?? null;
  for (const styled of element?.querySelectorAll<SVGElement>("[data-style]") ?? [])
    styled.style.cssText = styled.dataset.style ?? "";
  return element;
}
