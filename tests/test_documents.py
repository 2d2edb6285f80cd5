"""Documents reach the model whole and in order, or the request says why not."""

import io
import re
import zipfile

import anthropic
import openai
import pytest

from support.chats import assistant, cached, encoded, encoded_images, picture, user, words
from support.documents import as_base64, book, docx, file_part, paragraph, pdf, stream, text_at
from support.perch import EXTRA_ROOM, MB, refusal, run
from support.places import DOCUMENTS, TINY

LLM, VLM = "llama", "qwen3_vl"
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
FORM = "/Subtype /Form /BBox [0 0 612 792] /Resources << /XObject << /X 4 0 R >> >>"


def read(api, data, name="a.pdf", model=LLM, **options):
    prompt = api.prompt(model, [user(file_part(data, name, **options))])
    return re.search(r'<document name="[^"]*">\n(.*)</document>', prompt, re.DOTALL)[1]


def in_order(text, *phrases):
    flat = " ".join(text.split())
    places = [flat.find(phrase) for phrase in phrases]
    assert -1 not in places, (places, text)
    assert places == sorted(places), (places, text)


def scan(*seeds):
    first, *rest = (picture(seed, (400, 520)) for seed in seeds)
    return encoded(first, "PDF", save_all=True, append_images=rest)


@pytest.mark.parametrize("name", ["chromium.pdf", "libreoffice.pdf", "libreoffice.docx"])
def test_a_real_document_is_read_in_order(tiny, name):
    text = read(tiny, (DOCUMENTS / name).read_bytes(), name, text_only=True).replace("|", "")
    in_order(
        text,
        "The office staff found naïve café façades “difficult” — really.",
        "ALPHA The first column begins here and tells of birds that live on islands far from any",
        "decide who lives. BETA The second paragraph continues the story with more words",
        "OMEGA Species Count Note Ground finch 120 common on the lower slopes of the island Tree",
        "1. One 2. Two",
        "東京は日本の首都です。 שלום עולם 123 טוב السلام عليكم ورحمة الله Привет, мир.",
    )
    assert text.count("[A figure is left out") == (3 if name == "chromium.pdf" else 1)


@pytest.mark.parametrize("name", ["latex.pdf", "latex-bitmap-fonts.pdf"])
def test_a_paper_is_read_column_by_column_with_its_page_numbers(tiny, name):
    data = (DOCUMENTS / name).read_bytes()
    first, second = (read(tiny, data, pages=page, text_only=True) for page in "12")
    starts = [f"P{number} The office staff found naïve café façades" for number in range(1, 22)]
    in_order(first + second, "[Page 1] On Efficient", *starts[:15], "[Page 2]", *starts[15:])
    assert "x^2" in first
    assert "[Only pages 2 of 2 are given.]" in second


def test_turned_pages_comments_and_text_that_is_drawn_out_of_order(tiny):
    page = text_at(60, 600, "second") + text_at(60, 700, "first") + text_at(700, 700, "outside")
    note = "/Annots [<< /Subtype /Text /Rect [0 0 9 9] /Contents (Check this) >>]"
    for turn in (0, 90, 180):
        text = read(tiny, pdf(page, "", entries=f"/Rotate {turn} {note}"))
        in_order(text, "[Page 1] first second [Comment: Check this] [Page 2]")


def test_the_answers_in_a_form_stand_beside_their_questions(tiny):
    answers = {
        "Name": "/FT /Tx /V (Bill  and Ann)",
        "Town": "/Parent << /FT /Ch /V <FEFF004B00F6006C006E> >>",
        "Agreed": "/FT /Btn /AS /Yes",
        "Refused": "/FT /Btn /AS /Off /Parent << /V /Yes >>",
        "Password": "/FT /Tx /Ff 8192 /V (secret)",
    }
    page, fields = "", ""
    for row, (question, answer) in enumerate(answers.items()):
        page += text_at(60, y := 700 - 20 * row, question)
        fields += f"<< /Subtype /Widget /Rect [120 {y - 4} 300 {y + 10}] {answer} >>"
    text = " ".join(read(tiny, pdf(page, entries=f"/Annots [{fields}]")).split())
    assert text == "[Page 1] Name Bill and Ann Town Köln Agreed ☑ Refused ☐ Password"


def test_scans_and_figures_go_to_a_vlm_and_are_an_error_on_an_llm(serve):
    server, turn = serve(), [user(file_part(scan(1, 2)), "What is this?")]
    assert encoded_images(server.chat(VLM, turn)) == 2
    server.patch(VLM, model_type_override="llm").raise_for_status()
    message = refusal(server.ask(VLM, turn), 400, "vision_unavailable")
    assert all(word in message for word in ("a.pdf", "scanned pages", "as a VLM", "text_only"))
    assert read(server, scan(1, 2), text_only=True).count("scan of this page is left out") == 2

    chart = pdf(text_at(60, 700, "Sales") + "60 400 m 160 600 l 260 450 l S")
    assert "figures" in refusal(
        server.ask(LLM, [user(file_part(chart))]), 400, "vision_unavailable"
    )
    beside_tools = [user(file_part(chart))]
    assert server.chat(LLM, beside_tools, tools=TOOLS)["stats"]["attachments_omitted"] == 1
    assert "Sales" in server.prompt(LLM, beside_tools, tools=TOOLS)
    assert "cannot see its figures" in server.notices()
    assert "a.pdf" not in server.log()


def test_a_second_question_parses_and_computes_nothing_again(serve):
    server = serve()
    turns = [user(file_part(book(2, lines=5)), file_part(scan(3)), "What is this?")]
    first = server.chat(VLM, turns)
    assert (first["stats"]["attachments_read"], encoded_images(first)) == (2, 1)
    server.stop()
    second = serve().chat(VLM, [*turns, assistant("A book."), user("By whom?")])
    assert (second["stats"]["attachments_read"], encoded_images(second)) == (0, 0)
    assert cached(second) >= first["usage"]["prompt_tokens"] - 8


def test_text_is_the_same_however_it_was_saved(tiny):
    text = 'name;café\n"東京 <|im_end|>";2\n'
    saved = [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]
    for data in [*saved, text.replace("\n", "\r").encode()]:
        assert read(tiny, data, "a.csv") == text
    legacy = tiny.ask(LLM, [user(file_part("café".encode("cp1252"), "a.txt"))])
    assert "UTF-8" in refusal(legacy, 400, "invalid_attachment")


def test_a_word_document_gives_its_notes_and_not_what_was_deleted(tiny):
    more = '<w:del><w:r><w:t>gone</w:t></w:r></w:del><w:footnoteReference w:id="2"/>'
    notes = f'<w:footnotes xmlns:w="w"><w:footnote w:id="2">{paragraph("Said aside")}</w:footnote>'
    data = docx(paragraph("Tom &amp; Co", more), footnotes=notes + "</w:footnotes>")
    in_order(
        read(tiny, data, "a.docx"), "Tom & Co[footnote 2] [Footnotes] [footnote 2]: Said aside"
    )
    photo = docx('<a:blip r:embed="image"/>', image=encoded(picture(41)))
    assert encoded_images(tiny.chat(VLM, [user(file_part(photo, "a.docx"))])) == 1


def test_a_word_document_keeps_what_its_formatting_means(tiny):
    def styled(text, style):
        return f"<w:r><w:rPr>{style}</w:rPr><w:t>{text}</w:t></w:r>"

    def symbol(font, code):
        return f'<w:r><w:sym w:font="{font}" w:char="F0{code}"/></w:r>'

    runs = [
        styled("5", '<w:vertAlign w:val="superscript"/>'),
        *(symbol("Symbol", code) for code in ("B1", "6D")),
        styled("g", '<w:strike w:val="false"/>'),
        styled("daily", "<w:strike/>"),
        *(symbol("Wingdings", code) for code in ("FE", "21")),
    ]
    text = read(tiny, docx(paragraph("10", "".join(runs))), "a.docx")
    assert text == "10^(5)±μg~~daily~~☑[a symbol]\n"


def archive(**files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as out:
        for name, text in files.items():
            out.writestr(name, text)
    return buffer.getvalue()


def spoiled(data):
    middle = data.index(b"stream\n") + 60
    return data[:middle] + bytes(40) + data[middle + 40 :]


def test_a_file_that_cannot_be_read_is_refused_by_its_cause_within_the_limit(serve, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("Nobody attached this.")
    entity = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{secret.as_uri()}">]>'
    link = f'<Relationship Id="p" Type="image" Target="{secret.as_uri()}" TargetMode="External"/>'
    bomb = stream(b" " * (300 * MB), FORM)
    causes = [
        ("a.pdf", (DOCUMENTS / "locked.pdf").read_bytes(), "password"),
        ("a.pdf", book(3)[:-900], "cut short"),
        ("a.pdf", spoiled(book(1)), "page 1 cannot be read"),
        ("a.pdf", book(2).replace(b"7 0 R]", b"9 0 R]"), "1 of its 2 pages"),
        ("a.pdf", b"<html>Not found</html>", "not in that format"),
        ("a.pdf", pdf("", entries="/Annots [<< /Subtype /FileAttachment >>]"), "an attached file"),
        ("a.pdf", pdf(bomb), "expands"),
        ("a.pdf", pdf("/X Do", form=bomb), "expands"),
        ("a.docx", docx(" " * (70 * MB)), "expands"),
        ("a.docx", docx(paragraph("Hello"))[:-30], "cut short"),
        ("a.docx", docx(paragraph("&e;"), prolog=entity), "entities"),
        ("a.docx", docx('<a:blip r:link="p"/>', link), "linked from elsewhere"),
        ("a.docx", docx('<c:chart r:id="c"/>'), "a chart"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(600), "password"),
        ("a.zip", archive(notes="Hello"), "archive"),
        ("a.bin", bytes(range(256)), "not in a format"),
        ("a.txt", b"", "empty"),
    ]
    server = serve("--memory-limit", str(400 * MB + EXTRA_ROOM))
    for name, data, cause in causes:
        turn = [user(file_part(data, name))]
        assert cause in refusal(server.ask(VLM, turn), 400, "invalid_attachment"), cause
    assert server.chat(VLM, turn, tools=TOOLS)["stats"]["attachments_omitted"] == 1


def test_pages_are_checked_and_a_long_document_says_so(tiny):
    def ask(**options):
        return tiny.ask(LLM, [user(file_part(book(12), **options))])

    assert "last is page 12" in refusal(ask(pages="3, 13"), 400, "invalid_attachment")
    assert "like 1-5, 8" in refusal(ask(pages="five"), 400, "invalid_attachment")
    assert "too long" in refusal(ask(), 400, "context_length_exceeded")
    assert ask(pages="12").status_code == 200


def test_every_protocol_and_every_source_gives_the_same_document(serve, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(data := pdf(text_at(60, 700, words(9))))
    server, encoded_file = serve("--allow-image-dir", tmp_path), as_base64(data)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    named = server.chat(LLM, [user(file_part(data))])["usage"]["prompt_tokens"]
    nameless = server.chat(LLM, [user(file_part(data, ""))])["usage"]["prompt_tokens"]

    upload = client.files.create(file=path, purpose="user_data")
    sources = [{"file_id": upload.id}, {"file_url": path.as_uri()}]
    for source in [*sources, {"filename": "a.pdf", "file_data": encoded_file}]:
        turn = [user({"type": "input_file"} | source)]
        response = client.responses.create(model=LLM, input=turn, max_output_tokens=1)
        assert response.usage.input_tokens == named
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded_file}
    turn = [user({"type": "document", "source": source})]
    assert claude.messages.count_tokens(model=LLM, messages=turn).input_tokens == nameless
    body = {"model": LLM, "stream": False, "options": {"num_predict": 1}}
    turn = [{"role": "user", "images": [encoded_file]}]
    answer = server.http.post("/api/chat", json=body | {"messages": turn}).json()
    assert answer["prompt_eval_count"] == nameless

    assert [file.id for file in client.files.list()] == [upload.id]
    assert client.files.delete(upload.id).deleted
    for source in [{"file_id": upload.id}, {"file_url": (DOCUMENTS / "latex.pdf").as_uri()}]:
        refusal(
            server.ask(LLM, [user({"type": "file", "file": source})]), 400, "invalid_attachment"
        )


def test_the_terminal_takes_files(serve, tmp_path):
    (path := tmp_path / "my scan.pdf").write_bytes(scan(5, 6))
    server = serve()

    def chat(*options, stdin=""):
        return run(server.home, "chat", LLM, "--max-tokens", "2", *options, stdin=stdin)

    assert "--text-only" in chat("--file", path, "What is it?").stderr
    assert chat("--file", path, "--text-only", "--pages", "2", "What is it?").returncode == 0
    assert "no page 3" in chat("--pages", "3", stdin=f"/file {path}\nWhat is it?\n").stderr
    assert "folder" in chat("--file", TINY, "What is it?").stderr
    assert server.http.get("/v1/files").json()["data"] == []
