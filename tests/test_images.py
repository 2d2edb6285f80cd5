"""An image reaches the model as a viewer would show it, or the request says why not."""

import base64
import io
import struct
import urllib.parse
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.chats import assert_equal, distance, encoded, picture, user
from support.perch import refusal
from support.places import VISION_FAMILIES

MODEL = "idefics3"


def look(api, image, model=MODEL):
    return api.chat(model, [user(image, "What is it?")], max_tokens=1)


def as_viewed(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def assert_seen_as_viewed(api, data):
    """Decoders round differently, so the yardstick is the same picture upside down."""
    viewed = as_viewed(data)
    seen, expected = look(api, data), look(api, viewed)
    wrong = look(api, ImageOps.invert(ImageOps.flip(viewed)))
    assert distance(seen, expected) < min(0.25, distance(wrong, expected) / 4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation(tiny, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_seen_as_viewed(tiny, encoded(picture(), kind, exif=exif))


def test_transparency_is_on_white_whatever_lies_under_it(tiny):
    pixels = np.array(picture().convert("RGBA"))
    pixels[:60, :, 3] = 0
    pixels[60:80, :, 3] = 128
    first = encoded(Image.fromarray(pixels))
    pixels[:60, :, :3] = (255, 0, 0)
    assert_equal(look(tiny, first), look(tiny, Image.fromarray(pixels)))
    assert_seen_as_viewed(tiny, first)


ANIMATED = {"save_all": True, "append_images": [picture(1)]}
ENCODINGS = {
    "16-bit": encoded(Image.fromarray(np.asarray(picture().convert("L")).astype(np.uint16) * 257)),
    "grey": encoded(picture().convert("L")),
    "palette": encoded(picture().convert("P")),
    "cmyk": encoded(picture().convert("CMYK"), "JPEG", quality=95),
    "cmyk tiff": encoded(picture().convert("CMYK"), "TIFF"),
    "palette tiff": encoded(picture().convert("P"), "TIFF"),
    "progressive": encoded(picture(), "JPEG", progressive=True),
    "bmp": encoded(picture(), "BMP"),
    **{f"animated {kind}": encoded(picture(), kind, **ANIMATED) for kind in ("GIF", "PNG", "WEBP")},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_formats_go_by_their_bytes(tiny, name):
    assert_seen_as_viewed(tiny, ENCODINGS[name])


def test_published_images(tiny, corpus):
    for path in sorted((corpus / "images").glob("*/*")):
        if path.suffix not in (".heic", ".heif", ".avif"):
            assert_seen_as_viewed(tiny, path.read_bytes())


@pytest.mark.skipif("sys.platform == 'darwin'", reason="macOS decodes these")
@pytest.mark.parametrize("brand", ["heic", "avif"])
def test_system_formats_are_named(tiny, brand):
    data = struct.pack(">I", 24) + b"ftyp" + brand.encode() + bytes(4) + b"mif1miaf" + bytes(64)
    assert brand.upper() in refusal(tiny.ask(MODEL, [user(data)]), 400, "invalid_image")


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_odd_sizes(tiny, family):
    for size in [(1, 1), (257, 27), (2, 400)]:
        assert look(tiny, picture(size=size), family)["stats"]["images_encoded"] == 1
    sliver = tiny.ask(family, [user(picture(size=(5000, 1)))])
    assert "5000x1" in refusal(sliver, 400, "invalid_image")


def test_a_24_megapixel_photo_is_scaled_down(tiny):
    large = look(tiny, encoded(picture(size=(6000, 4000)), "JPEG"))
    assert (
        large["usage"]["prompt_tokens"]
        == look(tiny, picture(size=(600, 400)))["usage"]["prompt_tokens"]
    )
    assert large["stats"]["peak_bytes"] < 32 << 20


def test_limits_refuse_before_decoding(tiny):
    data = bytearray(encoded(picture()))
    data[16:24] = struct.pack(">II", 20_000, 10_001)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert "200 megapixels" in refusal(tiny.ask(MODEL, [user(bytes(data))]), 400, "invalid_image")
    padded = encoded(picture()) + bytes(50 << 20)
    assert "50 MB" in refusal(tiny.ask(MODEL, [user(padded)]), 400, "invalid_image")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP"])
def test_a_truncated_file_is_an_error_before_the_stream_starts(tiny, kind):
    whole = encoded(picture(), kind)
    response = tiny.ask(MODEL, [user(picture(), whole[: len(whole) * 2 // 3])], stream=True)
    assert refusal(response, 400, "invalid_image")


def test_base64_as_people_paste_it(tiny):
    data = encoded(picture())
    plain, expected = base64.b64encode(data).decode(), look(tiny, data)
    for url in [
        plain,
        f" data:image/jpeg;charset=utf-8;base64,{plain.rstrip('=')}\n",
        "data:;base64," + base64.encodebytes(data).decode(),
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
        "data:image/png;base64," + urllib.parse.quote(plain, safe=""),
    ]:
        assert_equal(look(tiny, {"type": "image_url", "image_url": url}), expected)


def test_an_image_is_never_dropped(tiny):
    assert refusal(tiny.ask("llama", [user(picture())]), 400, "vision_unavailable")
    for kind, code in [("video_url", "invalid_attachment"), ("image_url", "invalid_request")]:
        assert refusal(tiny.ask(MODEL, [user({"type": kind})]), 400, code)
    assert refusal(tiny.ask(MODEL, [user(b"not an image")]), 400, "invalid_image")
