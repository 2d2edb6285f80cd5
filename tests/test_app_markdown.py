"""A reply in the real app says what the model said, with its Markdown and its maths rendered."""

import sys

import pytest

from support.desktop import DONE, launch
from support.parrot import parrot
from support.perch import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Xvfb and WebKitWebDriver")
RIGHT_ARROW = "\ue014"
AS_WRITTEN = [
    "2*3*4 = 24; 2**3 + 4**2 = 24; a*b*c; f(*args, **kwargs); src/**/*.ts",
    "5~10 minutes, or 20~30; __init__.py; __name__; snake_case_names",
    r"C:\Users\me\.config; \\server\share; ^\d+\.\d*$",
    "It costs $5, or $10-$20 with $HOME/$USER\nand a second line",
    "[1]: source",
]
NOT_TYPESET = [r"\(\frac{1}\)", r"\(\href{https://example.com}{a}\)", r"\(\def\a{\a\a}\a\)"]
SUM = "\n".join(f"+ a_{{{n}}} x^{{{n}}}" for n in range(30))
MATHS = rf"""## Maths

The area is \(\pi r^2\), a square is $x^2$, and $\vec{{v}} \in \mathbb{{R}}^n$ has $\pmb{{y}}_j$.
\[ \int_0^\infty e^{{-x^2}} dx = \frac{{\sqrt{{\pi}}}}{{2}} \tag{{1}} \]

- In a list, $\frac{{a}}{{b}}$:
  $$
  a
  + b
  - c
  $$

> $$
> \begin{{pmatrix}} 1 & 2 \\ 3 & 4 \end{{pmatrix}}
> $$

$$
{SUM}
$$"""
SENTENCE = "A small model that answers everyday questions quickly and fits on any laptop."
TABLE = f"""| Model | Context | Repository | Norm | Notes |
|---|--:|---|---|---|
| Qwen3 | 32,768 | mlx_community/Qwen3_30B_A3B_Instruct_2507 | $|x|$ | {SENTENCE} |
| Gemma | 131,072 | none | `a|b` | Short | Extra |"""
LISTS = """3 &times; 4 &ne; 5, 这是**“重点”**内容, *slanted* and ~~gone~~

- [x] Packed
- [ ] Posted

1. First
5. Fifth
   - Nested
2024. Later"""
WATCH = """window.violations = [];
    document.addEventListener('securitypolicyviolation', e => violations.push(e.violatedDirective));
"""
BROKEN_WORDS = """const broken = [];
    for (const cell of document.querySelectorAll('.markdown :is(th, td)'))
        for (const node of [...cell.childNodes].filter(node => node.nodeType === Node.TEXT_NODE))
            for (const {0: word, index} of node.data.matchAll(/[\\w,]+/g)) {
                const range = new Range();
                range.setStart(node, index);
                range.setEnd(node, index + word.length);
                if (new Set([...range.getClientRects()].filter(box => box.width)
                    .map(box => box.top)).size > 1) broken.push(word);
            }
    return broken;"""
# An italic x is 0.572 em wide in KaTeX's font, and narrower in the serif that stands in for it.
WIDTH_OF_X = """const x = [...document.querySelectorAll('.mathnormal')]
        .find(letter => letter.textContent === 'x');
    return x.getBoundingClientRect().width / parseFloat(getComputedStyle(x).fontSize);"""


def test_a_reply_says_what_the_model_said(models, tmp_path):
    parrot(models, "\n\n".join([*AS_WRITTEN, " ".join(NOT_TYPESET), LISTS, TABLE, MATHS]))
    with launch(tmp_path, "--model-dir", models) as app:

        def each(selector, expression):
            found = f"[...document.querySelectorAll('[data-testid=reply] {selector}')]"
            return app.script(f"return {found}.map(e => {expression})")

        def review(name, selector):
            each(selector, "e.scrollIntoView()")
            app.review(name)

        assert app.script("return document.fonts.size") == 0, "KaTeX is loaded at its first use"
        app.script(WATCH)
        app.send("Show me")
        app.wait("reply", DONE)
        wait_for(lambda: app.texts("reply", " .tex") == NOT_TYPESET)

        assert each(".markdown > p", "e.innerText")[: len(AS_WRITTEN)] == AS_WRITTEN
        assert "3 \u00d7 4 \u2260 5" in app.texts("reply")[0]
        assert app.texts("reply", " :is(strong, em, del)") == ["“重点”", "slanted", "gone"]
        assert each(".task", "e.getAttribute('aria-label')") == ["Done", "Not done"]
        assert each("ol > li", "e.dataset.marker") == ["1.", "5.", "2024."]
        assert app.texts("reply", " tr:last-child td")[-3:] == ["a|b", "Short", "Extra"]

        formulas = [" ".join(tex.split()) for tex in app.texts("reply", " annotation")]
        assert len(formulas) == 10
        assert {"|x|", r"\pi r^2", "x^2", "a + b - c"} < set(formulas)
        assert [len(app.texts("reply", f" {box} .katex")) for box in ("li", "blockquote")] == [2, 1]
        assert app.texts("reply", " :is(a, img, [role=link])") == []
        assert set(app.script("return [...document.fonts].map(font => font.status)")) == {"loaded"}
        assert app.script(WIDTH_OF_X) == pytest.approx(0.572, abs=0.01)
        assert each("svg[data-style]", "e.style.width") == ["0.471em"]
        review("markdown-maths", "h3")

        app.command("/window/rect", {"width": 860, "height": 520})
        wait_for(lambda: len(app.texts("reply", ' .sideways[tabindex="0"]')) == 2)
        assert app.script(BROKEN_WORDS) == []
        assert each(".markdown", "e.scrollWidth - e.clientWidth") == [0]
        review("markdown-text-small", ".markdown")
        review("markdown-table-small", "ol")
        review("markdown-maths-small", "h3")
        for box in ("div[tabindex]", ".display[tabindex]"):
            app.command(f"{app.element('reply', f' {box}')}/value", {"text": RIGHT_ARROW})
            wait_for(lambda box=box: each(box, "e.scrollLeft")[0] > 0)
        assert app.script("return violations") == []
