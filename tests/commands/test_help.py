import re

import pytest
from program import MODELS, row, run


def groups(*command):
    paragraphs = run(*command, "--help").out.split("\n\n")[2:]
    found = {p.split(":\n")[0]: re.findall(r"^  --([\w-]+)", p, re.M) for p in paragraphs}
    assert len(found) == len(paragraphs)
    return found


def keys(*command):
    return [key for group in groups(*command).values() for key in group]


@pytest.mark.parametrize("command", re.findall(r"^  (\w\S*)", run("--help").out, re.M))
def test_each_option_is_under_one_heading(command):
    found = groups(command)
    assert "json" in found["Options"]
    assert all(0 < len(group) < 20 for group in found.values())
    assert len(keys(command)) == len(set(keys(command)))


def test_bench_shows_what_it_uses_and_takes_the_rest():
    train, infer, serve = (set(keys("bench", job)) for job in ("train", "infer", "serve"))
    assert train | infer | serve == set(keys("bench"))
    assert {"n-layer", "device", "rounds"} <= train & infer & serve
    assert {"batch-size", "offload"} <= train - infer - serve
    assert "num-samples" in infer - train - serve and "clients" in serve - train - infer
    unused = {"max-iters": 3, "eval-interval": 1, "out-dir": "unused", "learning-rate": 0.1}
    assert not set(unused) & (train | infer | serve)
    sizes = {"rounds": 1, "clients": 1, "prompt_tokens": 2, "new_tokens": 3}
    assert row("bench", "serve", MODELS / "llama", **sizes, **unused)["output_tokens_per_s"] > 0
