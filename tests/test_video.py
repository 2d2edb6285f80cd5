"""Videos: the Qwens' own form, frames as images for the rest, and files that mislead."""

import json
import re

import pytest

from support.chats import assert_equal, assistant, cached, encoded_images, ids_of, steps_of, user
from support.media import ffmpeg, film, video_part
from support.perch import refusal
from support.places import MEDIA, TINY

EXPECTED = json.loads((MEDIA / "videos.json").read_text())
H264 = ("-c:v", "libx264", "-pix_fmt", "yuv420p")


@pytest.mark.parametrize("family", EXPECTED)
def test_the_qwens_answer_as_in_transformers(tiny, backend, family, tmp_path):
    for case in EXPECTED[family].values():
        turn = [user(video_part(film(tmp_path / "a.mov", *case["video"])), "What happens?")]
        assert tiny.tokens(family, turn) == json.loads(case["prompt_ids"])
        answer = tiny.chat(family, turn)
        assert ids_of(answer) == json.loads(case["output_ids"])
        logprobs = [step["logprob"] for step in steps_of(answer)]
        assert logprobs == pytest.approx(json.loads(case["logprobs"]), abs=0.05)


def test_a_second_question_decodes_and_computes_nothing_again(serve, tiny, tmp_path):
    turns = [user(video_part(film(tmp_path / "a.mp4", 20, 5, 96, 64, *H264)), "What happens?")]
    server = serve()
    first = server.chat("qwen2_5_vl", turns)
    assert (first["stats"]["attachments_read"], encoded_images(first)) == (1, 4)
    server.stop()
    turns += [assistant("A pan."), user("And then?")]
    second = serve().chat("qwen2_5_vl", turns)
    assert (second["stats"]["attachments_read"], encoded_images(second)) == (0, 0)
    assert cached(second) >= first["usage"]["prompt_tokens"] - 8
    assert_equal(second, tiny.chat("qwen2_5_vl", turns))


def test_other_vlms_get_frames_with_their_times_within_the_budget(serve, tmp_path):
    server = serve(models=TINY / "gemma3")

    def prompt(*video):
        turn = [user(video_part(film(tmp_path / "a.mp4", *video, *H264)))]
        times = re.findall(r"\[Frame at ([\d.]+) s\]", server.prompt("gemma3", turn))
        return [float(time) for time in times], len(server.tokens("gemma3", turn))

    assert prompt(21, 10, 96, 64)[0] == [0, 0.7, 1.3, 2]
    assert prompt(1, 1, 96, 64)[0] == [0]
    times, tokens = prompt(60, 2, 96, 64)
    server.patch("gemma3", max_context_window=tokens // 2).raise_for_status()
    fewer, tokens_within = prompt(60, 2, 96, 64)
    assert (fewer[0], fewer[-1]) == (times[0], times[-1]) == (0, 29.5)
    assert tokens_within < tokens // 2
    assert prompt(3, "1/10", 96, 64)[0] == [0, 10, 20]


def test_a_video_is_seen_as_a_player_shows_it(tiny, tmp_path):
    def look(data):
        return tiny.chat("qwen3_vl", [user(video_part(data))])

    upright = film(tmp_path / "upright.mov", 30, 1, 64, 128)
    sideways = ["-i", tmp_path / "upright.mov", "-vf", "transpose=clock", "-c:v", "rawvideo"]
    data = ffmpeg(tmp_path / "sideways.mov", *sideways)
    # The track's matrix is the last in the file. This one turns it a quarter, as a phone's does.
    one, zero, minus_one = (value.to_bytes(4, signed=True) for value in (65536, 0, -65536))
    before, _, after = data.rpartition(one + zero * 3 + one)
    assert_equal(look(before + zero + minus_one + zero + one + zero + after), look(upright))


def test_a_video_that_cannot_be_shown_says_why(tiny, tmp_path):
    data = film(tmp_path / "a.mp4", 30, 10, 160, 120, *H264, "-movflags", "faststart")
    start = data.index(b"mdat") + 4
    playlist = f"#EXTM3U\n#EXTINF:3,\n{(tmp_path / 'a.mp4').as_uri()}\n#EXT-X-ENDLIST\n".encode()
    for broken, cause in [
        (data[:-500], "cut short"),
        (data[:start] + bytes(len(data) - start), "damaged"),
        (b"\0\0\0\x08free" + playlist, "damaged"),
        (film(tmp_path / "a.mkv", 3, 1, 64, 64, *H264), "MP4 or MOV"),
    ]:
        answer = tiny.ask("qwen3_vl", [user(video_part(broken))])
        assert cause in refusal(answer, 400, "invalid_attachment")
    assert "frames" in refusal(
        tiny.ask("llama", [user(video_part(data))]), 400, "vision_unavailable"
    )
    assert "left out" in tiny.prompt("llama", [user(video_part(data, text_only=True))])
