import MarkdownIt from "markdown-it";
import { paragraph, plainLine } from "./blocks";
import { delimiterRun } from "./emphasis";
import { backslash } from "./escapes";
import { formula } from "./maths";
import type { Node } from "./nodes";
import { table } from "./tables";
import { toTree } from "./tree";

/** Parsing is redone as a reply grows, so a longer one is shown as plain text. */
const LONGEST_MARKDOWN = 100_000;

// CommonMark, less the rules that drop characters from text that was never meant as markup.
const parser = new MarkdownIt({ html: false, linkify: true });
parser.validateLink = (address) => /^https?:\/\//i.test(address);
parser.normalizeLinkText = (address) => address;
parser.core.ruler.enableOnly(["normalize", "block", "inline"]);
parser.block.ruler.disable(["reference", "lheading"]);
parser.block.ruler.before("table", "plain_line", plainLine);
parser.block.ruler.at("table", table, { alt: ["paragraph"] });
parser.block.ruler.at("paragraph", paragraph);
parser.inline.ruler.disable(["newline", "strikethrough"]);
parser.inline.ruler.before("escape", "formula", formula);
parser.inline.ruler.at("escape", backslash);
parser.inline.ruler.at("emphasis", delimiterRun);
parser.inline.ruler2.enableOnly([]);

export function parse(text: string): Node[] {
  if (text.length > LONGEST_MARKDOWN) return [{ type: "element", tag: "p", children: [text] }];
  return toTree(parser.parse(text, {}));
}
