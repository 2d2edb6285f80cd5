"""Writes PDFs and Word documents, and the parts that carry files."""

import base64
import io
import zipfile
import zlib

from support.chats import words

RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def file_part(data: bytes, name: str = "a.pdf", **options: object) -> dict:
    url = f"data:application/octet-stream;base64,{as_base64(data)}"
    return {"type": "file", "file": {"filename": name, "file_data": url} | options}


def text_at(x: float, y: float, text: str) -> str:
    return f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET\n"


def stream(data: bytes, entries: str = "") -> bytes:
    packed = zlib.compress(data)
    head = f"<< /Length {len(packed)} /Filter /FlateDecode {entries} >>\nstream\n"
    return head.encode() + packed + b"\nendstream"


def pdf(*pages: str | bytes, entries: str = "", form: bytes = b"null") -> bytes:
    """Each page is its drawing commands, or a whole stream. `/X Do` draws the `form`."""
    resources = "/Resources << /Font << /F 3 0 R >> /XObject << /X 4 0 R >> >>"
    kids = " ".join(f"{5 + 2 * index} 0 R" for index in range(len(pages)))
    objects: list[str | bytes] = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 612 792] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        form,
    ]
    for page in pages:
        contents = f"/Contents {len(objects) + 2} 0 R"
        objects.append(f"<< /Type /Page /Parent 2 0 R {contents} {resources} {entries} >>")
        objects.append(page if isinstance(page, bytes) else stream(page.encode()))
    out, table = b"%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(out):010} 00000 n \n"
        out += b"%d 0 obj\n%s\nendobj\n" % (
            number,
            body.encode() if isinstance(body, str) else body,
        )
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(out)}\n%%EOF\n"
    return out + (table + trailer).encode()


def book(pages: int, lines: int = 50, seed: int = 0) -> bytes:
    def page(number: int) -> str:
        line = seed + number * lines
        return "".join(text_at(60, 740 - 13 * i, words(12, line + i)) for i in range(lines))

    return pdf(*map(page, range(pages)))


def docx(body: str, links: str = "", prolog: str = "", **parts: str | bytes) -> bytes:
    """`parts` are named by their kind, such as `footnotes`."""
    spaces = f'xmlns:w="w" xmlns:a="a" xmlns:c="c" xmlns:r="{RELATIONSHIPS}"'
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        document = f"{prolog}<w:document {spaces}><w:body>{body}</w:body></w:document>"
        archive.writestr("word/document.xml", document)
        for kind, contents in parts.items():
            archive.writestr(f"word/{kind}.xml", contents)
            links += (
                f'<Relationship Id="{kind}" Type="{RELATIONSHIPS}/{kind}" Target="{kind}.xml"/>'
            )
        archive.writestr("word/_rels/document.xml.rels", f"<Relationships>{links}</Relationships>")
    return buffer.getvalue()


def paragraph(text: str, more: str = "") -> str:
    return f"<w:p><w:r><w:t>{text}</w:t></w:r>{more}</w:p>"
