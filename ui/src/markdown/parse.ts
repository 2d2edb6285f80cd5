import { Lexer, type MarkedToken, type Token } from "marked";

/** Parsing is redone as a reply grows, so a longer one is shown as plain text. */
const LONGEST_MARKDOWN = 100_000;
const ENTITIES: Record<string, string> = { amp: "&", lt: "<", gt: ">", quot: '"', nbsp: "\u00a0" };

/** Null where the text is to be shown as it is. */
export function parse(text: string): Token[] | null {
  try {
    return text.length > LONGEST_MARKDOWN ? null : Lexer.lex(text, { gfm: true });
  } catch {
    // Thousands of nested quotes exhaust the stack.
    return null;
  }
}

/** With no extension in use, every token is one of the library's own. */
export function known(tokens: Token[]): MarkedToken[] {
  return tokens as MarkedToken[];
}

export function withoutEntities(text: string): string {
  return text.replace(/&(amp|lt|gt|quot|nbsp);/g, (whole, name: string) => ENTITIES[name] ?? whole);
}

export function isWebAddress(address: string): boolean {
  return /^https?:\/\//i.test(address);
}
