import re

import pytest
from program import MODELS, attempt, refused, run


@pytest.mark.parametrize(
    ("typo", "key"),
    [
        ("n_layers", "n_layer"),
        ("n_embed", "n_embd"),
        ("learnign_rate", "learning_rate"),
        ("sede", "seed"),
    ],
)
def test_a_near_key_is_offered(tiny, typo, key):
    refused(f"did you mean {key}?", "train", tiny, **{typo: 1})


@pytest.mark.parametrize("word", ["reps_x", "speedup", "beam", "top_p", "data", "min_p", "n_beams"])
def test_a_far_key_is_not(tiny, word):
    refused("--help lists the keys", "train", tiny, **{word: 1})


def test_commands_get_the_same_hints():
    refused("did you mean train?", "trian")
    refused("lists them", "help_me")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("per_device_train_batch_size", "examples_per_update"),
        ("r", "lora_rank"),
        ("beta", "dpo_beta"),
        ("teacher_model", "teacher"),
        ("num_train_epochs", "epochs"),
        ("packing", "block_size"),
        ("max_steps", "max_iters"),
        ("max_length", "block_size"),
        ("model_name_or_path", "init_from"),
        ("bf16", "dtype, set to bfloat16"),
        ("report_to", "tensorboard"),
    ],
)
def test_keys_of_transformers_point_to_ours(tiny, theirs, ours):
    refused(f"use {ours}", "train", tiny, **{theirs.replace("_", "-"): 1})
    tiny.write_text(f"{theirs}: 1\n")
    refused(["tiny.yaml:1", f"use {ours}"], "train", tiny)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("max-model-len", "context"), ("max-num-seqs", "max_sequences"), ("lora-modules", "adapter")],
)
def test_keys_of_vllm_point_to_ours(theirs, ours):
    refused(f"use {ours}", "serve", m=MODELS / "gpt2", **{theirs: 1})


def test_a_hint_names_a_key_of_that_command():
    refused("use max_new_tokens", "sample", m=MODELS / "gpt2", max_length=5)
    for command in ("sample", "eval", "prepare"):
        keys = run(command, "--help").out.replace("-", "_")
        for theirs in ("max_steps", "output_dir", "torch_dtype", "model_name_or_path"):
            hint = re.search(r"; use (\w+)", attempt(command, **{theirs: 1}).err)
            assert hint is None or f"__{hint[1]}" in keys
