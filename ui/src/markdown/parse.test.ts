import fc from "fast-check";
import { expect, test } from "vitest";
import type { Node } from "./nodes";
import { parse } from "./parse";
import { reuse } from "./reuse";

const r = String.raw;

/** The tree on one line: `‹tag children›`, with a paragraph as its children alone. */
function outline(nodes: Node[]): string {
  const one = (node: Node): string => {
    if (typeof node === "string") return node;
    if (node.type === "rule") return "‹hr›";
    if (node.type === "code") return `‹pre${node.language} ${node.code}›`;
    if (node.type === "formula") return `‹${node.display ? "display" : "tex"} ${node.tex.trim()}›`;
    const inner = outline(node.children);
    if (node.type === "element") return node.tag === "p" ? inner : `‹${node.tag} ${inner}›`;
    if (node.type === "item") return `‹${node.marker ?? "•"} ${inner}›`;
    if (node.type === "task") return `‹${node.done ? "done" : "todo"} ${inner}›`;
    return `‹${node.type} ${inner}›`;
  };
  return nodes.map(one).join("");
}
const shown = (text: string) => outline(parse(text));

const WORDS = [
  ...["2*3*4 = 24", "2**3 + 4**2 = 24", "a*b*c", "a**b**c", "(a+b)*(c+d)*e", "(a+b)**2 + (c)**2"],
  ...["x * y * z", "2 ** 8", "*args, **kwargs", "f(*a, **b)", "{**a, **b}", "a *= 2", "长*宽*高"],
  ...["*.py and *.js", "src/**/*.ts", "**/build/**", "test_*.py", "*.*", "SELECT *", "COUNT(*)"],
  ...["/* a */", '"*" or "*"', "int *p, char* q", "f***", "****1234", "5~10 minutes, or 20~30"],
  ...["~/a and ~/b", "~5", "__init__.py", "__name__", "__init__()", "snake_case_names", "_a_b_"],
  ...[
    "self._x",
    "a ____",
    "x_1 + y_2",
    r`C:\Users\me\.config`,
    r`\\server\share\_old`,
    r`C:\*.txt`,
  ],
  ...[r`C:\$Recycle.Bin`, r`docs\_build`, r`logs\*`, r`^\d+\.\d*$`, r`\(\d{3}\)`, r`\[[a-z]+\]`],
  ...[r`s/\(a\)/\1/`, r`a\*b`, r`\w*\s*`, ".*a.*", "[a-z]*[0-9]*", r`\n\t\\`, r`¯\_(ツ)_/¯`],
  ...["$5 and $10", "$5-$10", "$1,000.50", "US$5 or US$6", "$5/$6", "$HOME/$USER"],
  ...["$PATH:$HOME", "${a}${b}", "$(pwd)$(date)", "$1 $2", "a[i](x)", "[1]", "a < b > c", "AT&T"],
  ...["&copy=1", "<b>a</b>", "<T>", "#1", "a|b", "[a]()", r`\[1\]`, "![a]()"],
];

test.each([
  ...WORDS,
  ...["[1]: source", "[1]: source 'title'", ">= 5", ">>> print(1)", "42.", "-", "a\nb\n  c"],
  ...["make \\\n  all", "5\n-\n3", "$$ - $$$", "$$ or $$", "kill $$ and echo $$", "$? and $!"],
  ...[
    "5 $ and 10 $",
    "5$ or 10$",
    "$ ls\n$ cd",
    "价格$5，另一个是6$",
    "costs $5 (in $)",
    "$a = $b;",
  ],
  ...["$$\na *b* c\n+ d\n- e", "\\[\nx\n- y", r`so \(\frac{a *b* c`, "so $x^2", "**unfinished"],
])("%j is shown as written", (text) => expect(shown(text)).toBe(text));

test("no character of text that is not markup is lost, whatever is next to it", () => {
  const line = fc.array(fc.constantFrom(...WORDS), { minLength: 1, maxLength: 6 });
  fc.assert(
    fc.property(line, fc.constantFrom(" ", ", ", " and ", "\n"), (words, gap) => {
      expect(shown(`So ${words.join(gap)}`)).toBe(`So ${words.join(gap)}`);
    }),
    { numRuns: 5000 },
  );
});

test("arithmetic keeps every operator, also inside bold text", () => {
  const operand = fc.constantFrom("2", "3.5", "x", "ab", "(a+b)", "f(x)", "v[0]", "x_1");
  const operator = fc.constantFrom("*", "**", " * ", " ** ", "+", "/", "~", "^", " = ", "*-");
  fc.assert(
    fc.property(operand, fc.array(fc.tuple(operator, operand)), (first, rest) => {
      const sum = first + rest.flat().join("");
      expect(shown(sum)).toBe(sum);
      if (!sum.includes("**")) expect(shown(`**${sum}**`)).toBe(`‹strong ${sum}›`);
    }),
  );
});

test("no letter is lost, however the markup falls", () => {
  const piece = fc.constantFrom(
    ...["é", "ж", "字", " ", "\n", "\n\n", "    ", "> ", "- ", "+ ", "1. ", "# ", "*", "**", "_"],
    ...["~~", "`", "|", "\n|-|-|\n", "$", "$$", "\\", r`\(`, r`\)`, r`\[`, r`\]`, "[", "]", "]: "],
    ...["](", ")", "![", "<", ">", "&", "===", "---", "[x] "],
  );
  const letters = (text: string) => text.replace(/[^éж字]/g, "");
  fc.assert(
    fc.property(fc.array(piece, { maxLength: 40, size: "max" }), (pieces) => {
      expect(letters(shown(pieces.join("")))).toBe(letters(pieces.join("")));
    }),
    { numRuns: 5000 },
  );
});

test.each([
  ["**a** *b* _c_ __d e__ ~~f~~", "‹strong a› ‹em b› ‹em c› ‹strong d e› ‹del f›"],
  ["***a*** **b *c*** ***d** e*", "‹em ‹strong a›› ‹strong b ‹em c›› ‹em ‹strong d› e›"],
  [
    "**Note:**text, (**a**), **b**/**c**",
    "‹strong Note:›text, (‹strong a›), ‹strong b›/‹strong c›",
  ],
  [
    "这是**“重点”**内容，**注意：**共**3**个",
    "这是‹strong “重点”›内容，‹strong 注意：›共‹strong 3›个",
  ],
  ["**강조(a)**는 *斜体*。", "‹strong 강조(a)›는 ‹em 斜体›。"],
  ["**N**ational ✅**Done**", "‹strong N›ational ✅‹strong Done›"],
  ["**2**3 = 8** **`a*`** **$5**", "‹strong 2**3 = 8› ‹strong ‹code a*›› ‹strong $5›"],
  [r`**/api/users** **C:\a\** **.env**`, r`‹strong /api/users› ‹strong C:\a\› ‹strong .env›`],
  ['*"Hi," she said.* *(aside)*', '‹em "Hi," she said.› ‹em (aside)›'],
  ["*one\ntwo*", "‹em one\ntwo›"],
  [r`\*not bold\* \$5 max\_new\_tokens`, "*not bold* $5 max_new_tokens"],
  ["&times; &hearts; &#x41; &amp;lt; `&lt;`", "× ♥ A &lt; ‹code &lt;›"],
  [
    "[*a*](https://a.org) **https://a.org/_b_**.",
    "‹link ‹em a›› ‹strong ‹link https://a.org/_b_››.",
  ],
  ["1. a\n1. b\n7. c\n\n3) d", "‹ol ‹1. a›‹1. b›‹7. c››‹ol ‹3) d››"],
  ["- [ ] a\n- [x] **b**\n- [y] c", "‹ul ‹• ‹todo a››‹• ‹done ‹strong b›››‹• [y] c››"],
  ["5\n+ 3\n- 2", "5‹ul ‹+ 3››‹ul ‹- 2››"],
  ["Title\n===\n15\n---\n> a\n>\n> b", "‹h2 Title›15‹hr›‹blockquote ab›"],
])("%j is markup", (text, expected) => expect(shown(text)).toBe(expected));

test.each([
  [r`\(\pi r^2\), \[a_1 * b_2 * c\]`, r`‹tex \pi r^2›,‹display a_1 * b_2 * c›`],
  [
    "$x^2$, $ y = 1 $, $n$th, $5$, $f(x)$",
    "‹tex x^2›, ‹tex y = 1›, ‹tex n›th, ‹tex 5›, ‹tex f(x)›",
  ],
  ["$5 buys $x$ of H$_2$O，即$ab$个", "$5 buys ‹tex x› of H‹tex _2›O，即‹tex ab›个"],
  [
    "$abc$ $2x + 3$ $(0, 1)$ $-1$ $Na^+$",
    "‹tex abc› ‹tex 2x + 3› ‹tex (0, 1)› ‹tex -1› ‹tex Na^+›",
  ],
  ["So:\n$$\na\n+ b\n\n- c\n$$\nend", "So:‹display a\n+ b\n\n- c›end"],
  ["So $$a\n- b$$ and \\[c\n+ d\\]", "So‹display a\n- b›and‹display c\n+ d›"],
  ["1. a\n   \\[\n   x\n   - y\n   \\]\n2. b", "‹ol ‹1. a‹display x\n- y››‹2. b››"],
  ["- $$\nx\n+ y\n$$", "‹ul ‹• ‹display x\n+ y›››"],
  ["> $$\n> x\n> + y\n> $$", "‹blockquote ‹display x\n+ y››"],
  [
    "**$x$** `$y$` `$$`\n- a\n```\n$$z$$\n```",
    "‹strong ‹tex x›› ‹code $y$› ‹code $$›‹ul ‹• a››‹pre $$z$$›",
  ],
  ["$$\n```\n$$\n```", "$$‹pre $$›"],
  ["- Price: $$\n- Other: $$", "‹ul ‹• Price: $$›‹• Other: $$››"],
])("the formulas in %j are found", (text, expected) => expect(shown(text)).toBe(expected));

test.each([
  ["| 1 | 2 | 3 |", "‹td 1›‹td 2›‹td 3›"],
  ["| 1 |", "‹td 1›‹td ›"],
  ["| $|x|$ | `a|b` |", "‹td ‹tex |x|››‹td ‹code a|b››"],
  [r`| \(\|x\|\) | a\|b<br>c |`, r`‹td ‹tex \|x\|››` + "‹td a|b\nc›"],
  ["| $ | $ |", "‹td $›‹td $›"],
])("the row %j keeps its cells", (row, cells) => {
  expect(shown(`| a | b |\n|---|---|\n${row}`)).toContain(`‹tbody ‹tr ${cells}››`);
});

// Parsed in quadratic time, these would outlast the test runner's own limit.
test.each([
  ...["*a ", "**a ", "_a ", "*a* ", "*", "[", "[a](", "![", "`a``", "<", "&", "\\", r`\*`, r`\(`],
  ...[
    r`\[ `,
    "\\[\n",
    "a \\[\n",
    "\\[a\n\n",
    "$",
    "$a ",
    "$a$ ",
    "$$\n",
    "a $$\n",
    "> ",
    "- ",
    "|",
  ],
  ...["a|\n", "|-", "|-|\n", "http://", "http://a.b ", " ", "a\n", "\\[ \\[\n\n", "- a \\[\n"],
])("a flood of %j gives a tree of bounded size", (piece) => {
  const text = `${piece.repeat(99_000 / piece.length)} end`;
  const all = shown(text);
  expect(all).toContain("end");
  expect(all.length).toBeLessThan(8 * text.length);
});

test.each([" ", "\n", "\n ", "a", "(", "|a", "/"])(
  "a flood of %j between marks is kept",
  (piece) => {
    for (const [open, close] of [
      ["$$", "$$"],
      ["$$\n", "$$"],
      ["$", "$"],
      [r`\(`, r`\)`],
      ["**", "**"],
    ])
      expect(shown(`${open}${piece.repeat(99_000 / piece.length)}!end${close}`)).toContain("!end");
  },
);

test("beyond the limits, text is shown as written", () => {
  const long = "**a** ".repeat(20_000);
  expect(shown(long)).toBe(long);
  expect(shown("$x$ ".repeat(1001))).toBe(`${"‹tex x› ".repeat(1000)}$x$`);
});

test("as a reply grows, its finished blocks stay the same objects", () => {
  const before = parse("# a\n\nb");
  const after = reuse(before, parse("# a\n\nb c"));
  expect(after[0]).toBe(before[0]);
  expect(outline(after)).toBe("‹h2 a›b c");
});
