import hljs from "highlight.js/lib/common";

const LONGEST_HIGHLIGHTED = 20_000;

export type Piece = { text: string; style: string };

/** The library writes escaped HTML. Only the text and the class names are taken from it. */
export function highlight(code: string, language: string): Piece[] {
  if (code.length > LONGEST_HIGHLIGHTED || !hljs.getLanguage(language))
    return [{ text: code, style: "" }];
  const html = hljs.highlight(code, { language, ignoreIllegals: true }).value;
  const page = new DOMParser().parseFromString(`<pre>\n${html}</pre>`, "text/html");
  const walker = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT);
  const pieces: Piece[] = [];
  for (let node = walker.nextNode(); node; node = walker.nextNode()) {
    pieces.push({ text: node.textContent ?? "", style: node.parentElement?.className ?? "" });
  }
  return pieces;
}
