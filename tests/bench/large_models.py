"""Models that do not fit: experts read from disk, and a model split over processes."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from bench.setting import Setting
from support.chats import endless, words
from support.mixtures import write_mixture
from support.peers import borrowing, lender
from support.perch import Server, store_settings
from support.places import REAL_LLM

Rows = Iterator[tuple[str, ...] | str]
PROMPT_WORDS, REPLY_TOKENS = 256, 96


def measure(server: Server, folder: Path, seed: int, batch: int = 1) -> dict[str, float]:
    """Replies are sampled, since a greedy one repeats itself and so its experts."""
    options = {"max_tokens": REPLY_TOKENS, "temperature": 1, "top_k": 0, "top_p": 1}
    options |= endless(folder.name, folder.parent)

    def ask(own: int) -> dict:
        prompt = words(PROMPT_WORDS if batch == 1 else 4, own)
        return server.ask(folder.name, prompt, seed=own, **options).raise_for_status().json()

    with ThreadPoolExecutor(batch) as pool:
        first, *_ = pool.map(ask, range(seed * batch, (seed + 1) * batch))
    stats = first["stats"]
    experts = stats.get("experts", {"hits": 1, "choices": 1})
    return {
        "prefill": first["usage"]["prompt_tokens"] / stats["prefill_seconds"],
        "decode": batch * (REPLY_TOKENS - 1) / stats["decode_seconds"],
        "hits": experts["hits"] / experts["choices"],
    }


def medians(setting: Setting, servers: list[Server], folder: Path, batch: int = 1) -> list[dict]:
    """Rounds alternate between the servers. The first warms them up."""
    seeds = range(1 + setting.decode_rounds)
    _, *rounds = ([measure(own, folder, seed, batch) for own in servers] for seed in seeds)
    return [
        {key: statistics.median(entry[key] for entry in own) for key in own[0]}
        for own in zip(*rounds, strict=True)
    ]


def against(own: dict[str, float], base: dict[str, float], key: str) -> str:
    return f"{own[key]:.0f} ({own[key] / base[key]:.2f})"


def experts(setting: Setting) -> Rows:
    models, shares = setting.home / "models", (1, 0.5, 0.25)
    models.mkdir(parents=True)
    size = write_mixture(models, "mixture", layers=8, experts=64, top_k=8, hidden=1024, inner=256)
    for share in shares:
        cache, own = {"expert_ram_bytes": int(share * size)}, {"mixture": {"stream_experts": True}}
        store_settings(setting.home / str(share), cache=cache, models=own)
    with ExitStack() as stack:
        homes = (setting.home / str(own) for own in ("loaded", *shares))
        servers = [
            stack.enter_context(Server(own, "--model-dir", models, "--no-cache")) for own in homes
        ]
        loaded, *streamed = medians(setting, servers, models / "mixture")
    yield "Experts cached", "Prefill, tokens/s", "Decode, tokens/s", "Hit rate"
    yield "Fully loaded", f"{loaded['prefill']:.0f}", f"{loaded['decode']:.0f}", ""
    for share, own in zip(shares, streamed, strict=True):
        speeds = (against(own, loaded, key) for key in ("prefill", "decode"))
        yield f"{share:.0%}", *speeds, f"{own['hits']:.0%}"
    yield "In brackets is the ratio to the loaded model. The target at 100% is at least 0.7."


def split(setting: Setting) -> Rows:
    folder = setting.weights(REAL_LLM)
    flags = ("--model-dir", folder, "--no-cache")
    with ExitStack() as stack:
        lenders = [stack.enter_context(lender(setting.home / own, *flags)).url for own in "ab"]
        servers = [stack.enter_context(Server(setting.home / "alone", *flags))]
        for count in (1, 2):
            peers = borrowing(*lenders[:count])
            servers.append(stack.enter_context(Server(setting.home / str(count), *flags, *peers)))
            servers[-1].patch(folder.name, use_peers=True).raise_for_status()
        single, batched = (medians(setting, servers, folder, batch) for batch in (1, 4))
    yield "Processes", "Prefill, tokens/s", "Decode, tokens/s", "Decode of 4 requests, tokens/s"
    for index, (own, together) in enumerate(zip(single, batched, strict=True)):
        speeds = (against(own, single[0], key) for key in ("prefill", "decode"))
        yield str(index + 1), *speeds, against(together, batched[0], "decode")
    yield "In brackets is the ratio to one process. The target for two is at least 0.7."
