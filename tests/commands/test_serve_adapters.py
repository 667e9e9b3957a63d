"""`serve --adapter`: requests choose among the base and its adapters."""

import json
import shutil
import struct
from pathlib import Path

import pytest
from program import refused, row, run
from serving import Server

LORA = {"lora_rank": 4, "max_iters": 10, "learning_rate": 1e-2, "block_size": 48, "batch_size": 2}
LORA |= {"eval_interval": 0, "device": "cpu"}
CHAT = {"messages": [{"role": "user", "content": "the cat"}], "max_tokens": 12, "temperature": 0}


@pytest.fixture
def tuned(chat_model):
    """`plain` has the base's tokenizer and template, and `chatml` has its own, with more tokens."""
    turns = [*CHAT["messages"], {"role": "assistant", "content": "sat on the mat"}]
    Path("chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 10)
    keys = LORA | {"init_from": chat_model, "dataset": "chats.jsonl"}
    run("train", out_dir="plain", **keys)
    run("train", out_dir="chatml", chat_template="chatml", **keys | {"block_size": 64})
    return {"tiny": chat_model, "a": "plain", "b": "chatml"}


def test_each_has_its_own_tokens_template_and_prefixes(tuned):
    def reply(server, **body):
        answer = server.ask("/v1/chat/completions", CHAT | {"logprobs": True} | body)
        (choice,) = answer["choices"]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        return (
            choice["message"],
            logprobs,
            answer["usage"]["prompt_tokens_details"]["cached_tokens"],
        )

    with Server(
        tuned["tiny"], arguments=["--adapter", "a=plain", "--adapter", "b=chatml"]
    ) as server:
        assert [model["id"] for model in server.ask("/v1/models")["data"]] == list(tuned)
        assert server.ask("/v1/models/b")["id"] == "b"
        error = server.ask("/v1/completions", {"model": "c", "prompt": "the"}, status=404)["error"]
        assert "tiny, a, b" in error["message"]
        for name, folder in tuned.items():
            with Server(folder) as alone:
                expected = reply(alone)
            message, logprobs, cached = reply(server, model=name)
            assert (message, cached) == (expected[0], 0)
            assert logprobs == pytest.approx(expected[1], abs=1e-4)
            assert reply(server, model=name)[2] > 0
        added = {"prompt": "<|im_end|>", "add_special_tokens": False}
        ids = server.ask("/tokenize", added | {"model": "b"})["tokens"]
        assert len(ids) == 1
        server.ask("/v1/completions", {"model": "a", "prompt": ids}, status=400)


def test_mistakes(tuned):
    keys = {"m": tuned["tiny"], "port": 0, "served_model_name": "tiny"}
    for adapter in ("plain", "=plain", "a="):
        refused("NAME=FOLDER", "serve", adapter=adapter, **keys)
    refused("two models", "serve", adapter="tiny=plain", **keys)
    refused("does not exist", "serve", adapter="a=./missing", **keys)
    refused("not an adapter", "serve", adapter=f"a={tuned['tiny']}", **keys)
    run("export", m="plain", o="other")
    refused("other weights", "serve", adapter="a=plain", **keys | {"m": "other"})
    shutil.copytree("plain/last", "damaged")
    Path("damaged/backspool.json").unlink()
    file = Path("damaged/adapter_model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + struct.pack("<f", float("nan")))
    refused("not finite", "serve", adapter="a=damaged", **keys)
    blocks = {"init_from": tuned["tiny"], "dataset": "chats.jsonl", "weights": "q8_0"}
    run("train", out_dir="blocks", **blocks, **LORA)
    refused("--weights", "serve", "--adapter", "a=plain", "b=blocks", **keys)
    with Server(tuned["tiny"], adapter="b=blocks") as server:
        assert "held in q8_0" in server.log()


@pytest.mark.parametrize(
    ("job", "keys"),
    [("infer", {}), ("infer", {"adapters": 3, "num_samples": 7}), ("serve", {"adapters": 2})],
)
def test_bench_decodes_with_adapters(job, keys):
    sizes = {"rounds": 1, "prompt_tokens": 8, "new_tokens": 4, "clients": 4, "lora_rank": 4}
    assert row("bench", job, "char-cpu", **sizes, **keys)["decode_tokens_per_s"] > 0
