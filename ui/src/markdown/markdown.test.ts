import fc from "fast-check";
import { render } from "svelte/server";
import { expect, test } from "vitest";
import Markdown from "./Markdown.svelte";

const html = (text: string) =>
  render(Markdown, { props: { text } }).body.replace(/<!--.*?-->/g, "");

test("tables, lists and emphasis become elements", () => {
  const page = html("| a | b |\n|---|--:|\n| 1 | **2** |\n\n3. x &amp; y");
  expect(page).toContain('<td class="right"><strong>2</strong></td>');
  expect(page).toContain('<ol><li data-marker="3."><p>x &amp; y</p></li>');
});

test("whatever is written, nothing can run or be fetched", () => {
  const pieces = fc.constantFrom(
    ...["<script>a()</script>", "<img src=x onerror=a()>", "<a href='x'>", "<style>", "<iframe>"],
    ...["![a](https://example.com/a.png)", "[a](javascript:a())", "<https://example.com>"],
    ...["\n", "\n\n", "> ", "- ", "# ", "`", "*", "|", '"', "&lt;script&gt;"],
  );
  fc.assert(
    fc.property(fc.array(pieces), (parts) => {
      const tags =
        html(parts.join(""))
          .replace(/"[^"<]*"/g, "")
          .match(/<[^>]*>/g) ?? [];
      expect(
        tags.filter((tag) => /^<(script|img|a|style|iframe)\b|\s(src|href|on\w+)=/.test(tag)),
      ).toEqual([]);
    }),
  );
});

test("endless nesting is still shown", () => {
  expect(html(`${">".repeat(5000)} deep`)).toContain("deep");
});
