import { expect, test } from "vitest";
import { layOut } from "./typeset";

const r = String.raw;
const markup = (tex: string) => (layOut(tex, true) as unknown as { toMarkup(): string }).toMarkup();
const nested = (open: string, close: string, depth: number) =>
  `${open.repeat(depth)}x${close.repeat(depth)}`;

test("a per cent sign hides nothing", () => {
  expect(markup(r`50% + 7\%`)).toContain("<mn>7</mn>");
});

test("style attributes are set aside", () => {
  expect(markup(r`\vec{v}`)).toMatch(/<svg[^>]* data-style=/);
  expect(markup(r`\vec{v}\pmb{x}`)).not.toMatch(/<(svg|mstyle)[^>]* style=/);
});

test("ordinary environments are within the limits", () => {
  const row = r`\frac{a}{b} & \dots & c \\`;
  expect(markup(r`\begin{pmatrix}${row.repeat(20)}\end{pmatrix}`)).toContain("mtable");
  expect(markup(r`\begin{alignat}{2} a &= b \end{alignat}`)).toContain("mtable");
});

test.each([
  ...[r`\frac{a`, r`\nonsense`, r`\href{https://a.org}{a}`, r`\url{https://a.org}`],
  ...[r`\includegraphics{a.png}`, r`\htmlClass{a}{b}`, r`\htmlStyle{color:red}{b}`],
  ...[r`\def\a{\a\a}\a`, r`\newcommand{\a}{b}\a`, r`\raisebox{99999em}{a}`, "x+".repeat(2001)],
  r`\begin{alignedat}{999999999}a\end{alignedat}`,
  r`\begin{aligned at}{999999999}a\end{aligned at}`,
  r`\begin{matrix}${"&".repeat(1500)}${r`\\`.repeat(1000)}\end{matrix}`,
  nested("{", "}", 1999).repeat(2),
  nested(r`\sqrt{`, "}", 500),
])("TeX %# is refused", (tex) => expect(layOut(tex, true)).toBeNull());
