"""Embeddings and reranking, against sentence-transformers and transformers."""

import json

import numpy as np
import openai
import pytest

from support.chats import words
from support.perch import Server, refusal
from support.places import FIXTURES, REAL_EMBEDDER, REAL_RERANKER

MODELS = FIXTURES / "retrieval"
EXPECTED = json.loads((MODELS / "expected.json").read_text())
TEXTS = EXPECTED["texts"]


@pytest.fixture(scope="module")
def shared_models(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), "--model-dir", MODELS) as server:
        yield server


def embed(server, model, texts=TEXTS, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    return np.array(
        [
            entry.embedding
            for entry in client.embeddings.create(model=model, input=texts, **options).data
        ]
    )


def rerank(server, model, **options):
    body = {
        "model": model,
        "query": EXPECTED["query"],
        "documents": TEXTS,
        "instruction": "Find it",
    }
    return server.http.post("/v1/rerank", json=body | options)


def assert_scores(server, model, expected):
    results = rerank(server, model).json()["results"]
    assert [result["index"] for result in results] == list(np.argsort(expected)[::-1])
    for result in results:
        assert result["relevance_score"] == pytest.approx(expected[result["index"]], abs=0.001)
        assert result["document"]["text"] == TEXTS[result["index"]]


def test_the_real_models(real):
    cosines = (embed(real, REAL_EMBEDDER) * EXPECTED[REAL_EMBEDDER]).sum(axis=1)
    assert cosines.min() >= 0.9999
    assert_scores(real, REAL_RERANKER, EXPECTED[REAL_RERANKER])
    kinds = [
        real.models()[repo.replace("/", "--")]["kind"] for repo in (REAL_EMBEDDER, REAL_RERANKER)
    ]
    assert kinds == ["embedding", "reranker"]


def test_xlm_roberta_and_qwen3(serve):
    server = serve(models=MODELS)
    for model in ("xlmr-reranker", "qwen3-reranker"):
        assert_scores(server, model, EXPECTED[model])
    assert np.allclose(embed(server, "xlmr-embedder"), EXPECTED["xlmr-embedder"], atol=0.001)
    server.patch("qwen3-reranker", model_type_override="embedding").raise_for_status()
    assert np.allclose(embed(server, "qwen3-reranker"), EXPECTED["qwen3-embedder"], atol=0.001)


@pytest.mark.parametrize(("model", "longest"), [("xlmr-embedder", 150), ("qwen3-reranker", 1700)])
def test_batched_equals_solo_in_either_encoding(serve, model, longest):
    server = serve(models=MODELS)
    server.patch(model, model_type_override="embedding")
    texts = [words(1 + 7 * seed % 90, seed) for seed in range(70)] + [words(longest)]
    together = embed(server, model, texts, encoding_format="float")
    alone = [embed(server, model, texts[index])[0] for index in (0, 33, 70)]
    assert np.allclose(together[[0, 33, 70]], alone, atol=1e-4)
    (short,) = embed(server, model, "wren", dimensions=8)
    assert len(short) == 8 and np.linalg.norm(short) == pytest.approx(1)
    assert server.status()["request_bytes"] == 0


def test_refusals(serve):
    server = serve(models=MODELS)

    def post(**body):
        return server.http.post("/v1/embeddings", json={"model": "xlmr-embedder"} | body)

    assert "Input 1" in refusal(post(input=["a", words(900)]), 400, "context_length_exceeded")
    assert post(input=words(900), truncate=True).json()["usage"]["total_tokens"] == 510
    for bad in [[], [99999], [{}]]:
        assert refusal(post(input=bad), 400, "invalid_request")
    assert "embedding model" in refusal(server.ask("xlmr-embedder"), 400, "invalid_request")
    assert "reranker" in refusal(rerank(server, "xlmr-embedder"), 400, "invalid_request")
    assert refusal(server.patch("xlmr-embedder", model_type_override="llm"), 400, "invalid_request")
    assert len(rerank(server, "xlmr-reranker", top_n=2).json()["results"]) == 2


def test_another_tokenizers_ids_are_refused_and_the_models_own_are_read(shared_models):
    def post(tokens, **options):
        body = {"model": "xlmr-embedder", "input": [tokens]} | options
        return shared_models.http.post("/v1/embeddings", json=body)

    def tokenize(text):
        body = {"model": "xlmr-embedder", "prompt": text}
        return shared_models.http.post("/tokenize", json=body).json()["tokens"]

    own = tokenize("a wren")
    for foreign in ([64, 289, 17], [15339, 1917], own[1:], own[:-1]):
        assert "check_embedding_ctx_length" in refusal(post(foreign), 400, "invalid_request")
    for text in ("a wren", words(900)):
        vector = post(tokenize(text), truncate=True).json()["data"][0]["embedding"]
        expected = embed(shared_models, "xlmr-embedder", text, extra_body={"truncate": True})
        assert np.allclose(vector, expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("route", "model"), [("embeddings", "xlmr-embedder"), ("rerank", "xlmr-reranker")]
)
def test_the_truncate_setting_yields_to_a_profile_and_a_request(shared_models, route, model):
    def passes(name, **options):
        body = {"model": name, "input": words(900), "query": "a", "documents": [words(900)]}
        response = shared_models.http.post(f"/v1/{route}", json=body | options)
        return response.is_success or not refusal(response, 400, "context_length_exceeded")

    assert not passes(model)
    shared_models.patch(model, truncate=True).raise_for_status()
    shared_models.patch(f"{model}:whole", truncate=False).raise_for_status()
    assert passes(model) and not passes(model, truncate=False)
    assert not passes(f"{model}:whole") and passes(f"{model}:whole", truncate=True)
