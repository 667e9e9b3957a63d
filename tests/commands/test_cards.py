"""Which card a command takes, and what it says of the others."""

from pathlib import Path

import pytest
from program import MODELS, refused, rows, run, stand_in_cards

SAMPLE = ["sample", "-m", MODELS / "gpt2", "-p", "3 1 4", "-k", 2, "--dtype=float32"]


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_an_old_card_is_passed_over(name):
    said = run(*SAMPLE, device=name, env=stand_in_cards("on")).err
    assert said.count("cuda:0 (Old) is older than Ampere") == 1
    assert "device: cuda:1, New" in said


def test_auto_says_why_it_takes_the_cpu():
    said = run(*SAMPLE, env=stand_in_cards("o")).err
    assert "cuda:0 (Old) is older than Ampere" in said
    assert "device: cuda" not in said


def test_cards_keep_their_numbers():
    env = stand_in_cards("non")
    said = run(*SAMPLE, device="cuda:2", env=env).err
    assert "device: cuda:2" in said
    assert "Ampere" not in said
    refused(["cuda:1 (Old)", "Ampere", "--device cuda:0"], *SAMPLE, device="cuda:1", env=env)
    refused("the last is cuda:2", *SAMPLE, device="cuda:3", env=env)
    refused(["Ampere", "--device cpu"], *SAMPLE, device="cuda", env=stand_in_cards("oo"))
    (cuda,) = (found for found in rows("info", env=env) if found["backend"] == "cuda")
    assert [card["id"] for card in cuda["devices"]] == ["cuda:0", "cuda:2"]
    assert cuda["passed_over"][0] in run("info", env=env).out


@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="there is no NVIDIA driver here")
def test_auto_says_why_it_cannot_reach_a_card():
    assert "cuda is not available" in run(*SAMPLE, env={"CUDA_VISIBLE_DEVICES": ""}).err
