"""Whisper: transformers' tokens, every format of sound, and recordings in a chat."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import openai
import pytest

from support.chats import user
from support.documents import as_base64
from support.hub import Hub
from support.media import RATE, convert_to_mlx, ffmpeg, film, recording, transcribe, video_part
from support.perch import AS_A_MAC_IN_FLOAT32, MB, METAL_ROOM, ON_METAL, refusal, run
from support.places import MEDIA, REAL_LLM, REAL_VLM, TINY, WHISPER

EXPECTED = json.loads((MEDIA / "speech.json").read_text())
ENGLISH, SAID = recording("english"), EXPECTED[WHISPER]["plain"]["text"]
FIRST_TIMESTAMP = 50364


def assert_as_transformers(api, model, case):
    options = dict(case["options"])
    route = "translations" if options.pop("task", None) else "transcriptions"
    has_times = options.pop("return_timestamps", False)
    options |= {"model": model, "response_format": "verbose_json" if has_times else "json"}
    answer = transcribe(api, recording(*case["pieces"]), route, **options).json()
    assert answer["text"] == case["text"]
    if has_times:
        written = [token for segment in answer["segments"] for token in segment["tokens"]]
        # transformers keeps the timestamp that opens a segment which its window cut off.
        expected = json.loads(case["tokens"])
        repeats = [a == b >= FIRST_TIMESTAMP == c for a, b, c in triples(expected)]
        assert written == [
            token for token, is_kept in zip(expected, repeats, strict=True) if not is_kept
        ]


def triples(tokens):
    return zip([0, *tokens], tokens, [*tokens[1:], FIRST_TIMESTAMP], strict=False)


@pytest.mark.parametrize("model", EXPECTED)
def test_greedy_tokens_equal_transformers(real, model):
    assert real.models()[model.replace("/", "--")]["kind"] == "speech"
    for case in EXPECTED[model].values():
        assert_as_transformers(real, model, case)


def test_an_mlx_conversion_is_downloaded_and_runs_on_the_path_of_a_mac(real, serve, tmp_path):
    source = Path(real.models()["openai--whisper-tiny"]["path"])
    with Hub(convert_to_mlx(source, tmp_path / "source")) as hub:
        pulled = run(tmp_path / "home", "pull", "mlx/whisper", env=hub.env)
    assert pulled.returncode == 0, pulled.stderr
    server = serve(models=None, env=AS_A_MAC_IN_FLOAT32)
    assert_as_transformers(server, "whisper-1", EXPECTED[WHISPER]["prompted"])
    assert server.state("mlx--whisper") == "loaded"


def test_each_response_format_through_the_sdk(real):
    audio = openai.OpenAI(base_url=f"{real.url}/v1", api_key="none").audio

    def ask(form, data=ENGLISH, **options):
        file = ("a.wav", data)
        return audio.transcriptions.create(
            model=WHISPER, file=file, response_format=form, **options
        )

    assert ask("text") == SAID + "\n"
    assert "".join(getattr(event, "delta", "") for event in ask("json", stream=True)) == SAID
    cue = r"00:00:00{0}000 --> 00:00:0\d{0}\d{{3}}\nGood morning"
    assert re.match("1\n" + cue.format(","), ask("srt"))
    assert re.match("WEBVTT\n\n" + cue.format(r"\."), ask("vtt"))
    spanish = ask("verbose_json", recording("spanish"), timestamp_granularities=["segment"])
    assert (spanish.language, round(spanish.duration, 1)) == ("spanish", 5.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wav", "-ar 96000 -ac 8 -c:a pcm_s24le"),
        ("a.mp3", "-ar 44100 -ac 2"),
        ("untagged.mp3", "-q:a 4 -write_xing 0"),
        ("a.m4a", "-ar 48000 -ac 2"),
        ("surround.m4a", "-ar 48000 -ac 6"),
        ("a.flac", "-ar 11025"),
        ("a.ogg", "-ar 22050 -c:a flac"),
        ("a.opus", "-c:a libopus -ac 2"),
    ],
)
def test_any_format_rate_and_channels(real, tmp_path, name, options):
    data = ffmpeg(tmp_path / name, "-i", MEDIA / "english.wav", *options.split())
    answer = transcribe(real, data, response_format="verbose_json").json()
    assert "about the new computer" in answer["text"]
    assert answer["duration"] == pytest.approx(6.35, abs=0.1)
    # Nothing in an MP3 without a tag says how long it was.
    if name != "untagged.mp3":
        refusal(transcribe(real, data[: len(data) // 2]), 400, "invalid_attachment")


def test_silence_hiss_and_hum_give_no_text(real):
    hiss = np.random.default_rng(0).normal(0, 300, 35 * RATE)
    hum = 2000 * np.sin(np.arange(9 * RATE) * 2 * np.pi * 50 / RATE)
    for pieces in [(0.0,), (3.0,), (65.0,), (hiss,), (hum,)]:
        assert transcribe(real, recording(*pieces)).json()["text"] == ""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_long_recording_takes_no_more_memory_and_lets_a_chat_through(real, serve):
    server = serve(
        "--model-dir", real.models()["openai--whisper-tiny"]["path"], models=TINY / "llama"
    )
    server.chat("llama")
    transcribe(server, recording("english", 50.0), model="whisper-1").raise_for_status()
    short_peak = server.peak_resident_bytes()
    long = recording(*["english", 293.7] * 4)
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(transcribe, server, long, model="", response_format="verbose_json")
        answered = 0
        while not pending.done():
            answered += bool(server.chat("llama", max_tokens=4))
    starts = [own["start"] for own in pending.result().json()["segments"] if "Good" in own["text"]]
    assert starts == pytest.approx([0, 300, 600, 900], abs=6.5)
    assert answered > 8
    assert server.peak_resident_bytes() < short_peak + 24 * MB


def test_a_window_stays_within_what_is_reserved_for_it(real, serve, backend):
    server = serve(models=real.models()["openai--whisper-tiny"]["path"])
    server.load(*server.models())
    weights, reserved = server.status()["memory"]["mlx_active_bytes"], 0
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(transcribe, server, ENGLISH, model="", prompt="word " * 300)
        while not wait([pending], 0.02).done:
            memory = server.status()["memory"]
            if memory["mlx_active_bytes"] > weights:
                reserved = max(reserved, memory["request_bytes"])
    pending.result().raise_for_status()
    peak = server.status()["memory"]["mlx_peak_bytes"] - weights
    room = METAL_ROOM if ON_METAL or backend == "metal" else 0
    assert peak - room <= reserved <= 2 * peak + room


def test_what_cannot_be_transcribed_says_why(real, tiny):
    for fields, cause in [
        ({"language": "klingon"}, "`language`"),
        ({"language": "yue"}, "does not know cantonese"),
        ({"response_format": "xml"}, "`response_format`"),
        ({"temperature": "nan"}, "temperature"),
        ({"timestamp_granularities[]": "word"}, "does not time words"),
        ({"model": REAL_LLM}, "needs a speech model"),
    ]:
        assert cause in refusal(transcribe(real, ENGLISH, **fields), 400, "invalid_request")
    assert "no sound" in refusal(transcribe(real, b"Hello"), 400, "invalid_attachment")
    assert "speech model" in refusal(real.ask(WHISPER), 400, "invalid_request")
    route, kind = "/v1/audio/transcriptions", {"content-type": "multipart/form-data; boundary=b"}
    refusal(real.http.post(route, json={}), 400, "invalid_request")
    refusal(real.http.post(route, content=bytes(20 * MB), headers=kind), 400, "invalid_request")
    assert "Download" in refusal(
        transcribe(tiny, ENGLISH, model="whisper-1"), 404, "model_not_found"
    )


def test_a_chat_gets_the_words_of_a_recording_and_of_a_video(real, tiny, tmp_path):
    real.load("openai--whisper-tiny")
    real.unload("openai--whisper-base")
    sound = {"type": "input_audio", "input_audio": {"data": as_base64(ENGLISH), "format": "wav"}}
    assert SAID in real.prompt(REAL_LLM, [user(sound)])
    assert real.chat(REAL_LLM, [user(sound)], max_tokens=1)["stats"]["attachments_read"] == 0
    assert "no speech model" in refusal(tiny.ask("llama", [user(sound)]), 400, "invalid_attachment")

    options = ("-i", MEDIA / "english.wav", "-pix_fmt", "yuv420p")
    turn = [user(video_part(film(tmp_path / "a.mp4", 6, 1, 64, 64, *options)))]
    assert "[0:00] Good morning" in real.prompt(REAL_VLM, turn)
    (note,) = tiny.chat("qwen3_vl", turn)["stats"]["attachment_notes"]
    assert "no speech model" in note
    assert note in tiny.notices()


def test_the_command(real, real_models, tmp_path):
    def command(home, *arguments):
        return run(home, "transcribe", *arguments, env=real_models)

    assert command(tmp_path, WHISPER, MEDIA / "english.wav").stdout == SAID + "\n"
    subtitles = command(real.home, "whisper-tiny", MEDIA / "english.wav", "--format", "vtt")
    assert subtitles.stdout.startswith("WEBVTT\n\n00:00:00.000")
    assert "has no sound" in command(tmp_path, WHISPER, MEDIA / "film.png").stderr
