"""What each family makes of its config.json, against transformers."""

import json
from pathlib import Path

import pytest
from families import (
    IDS,
    ONE_STEP,
    YARN,
    assert_same_logprobs,
    config_in,
    load,
    make_model,
    numbers_and_switches_changed,
)
from program import MODELS, attempt, refused, row, run, shared

hf = pytest.importorskip("transformers")

SMALL = {"vocab_size": 37, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 40}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SHRUNK = {
    "granite-4.0-350m": {"shared_intermediate_size": 16, "layer_types": ["attention"] * 2}
    | {"mamba_n_heads": 4},
    "gemma-3-1b-it": {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2},
}
# Other values for keys that are not numbers or switches.
OTHERS = {
    "hidden_act": ["gelu_new", "relu"],
    "hidden_activation": ["silu", "gelu"],
    "layer_types": [["mamba", "attention"], ["full_attention", "sliding_attention"]],
    "normalization_function": ["layernorm"],
    "position_embedding_type": ["nope"],
    "rope_scaling": [YARN, {"rope_type": "dynamic", "factor": 2.0}],
    "attn_logit_softcapping": [0.5],
    "final_logit_softcapping": [0.5],
}


def changes_of(config):
    yield from numbers_and_switches_changed(config)
    yield from ((key, other) for key in config for other in OTHERS.get(key, []))


@pytest.mark.parametrize("name", SHRUNK)
def test_each_key_of_a_real_config_is_followed_or_refused(name):
    real = config_in(shared(f"configs/{name}")) | SMALL | SHRUNK[name] | {"torch_dtype": "float32"}
    followed = 0
    for key, value in [("model_type", real["model_type"]), *changes_of(real)]:
        config = real | {key: value}
        Path("config.json").write_text(json.dumps(config))
        result = attempt("info", "config.json")
        if result.returncode != 0:
            assert key in result.err or key == "num_hidden_layers", key
            continue
        try:
            model = make_model(config)
        except Exception as error:
            assert "mamba" in str(error).lower(), key  # transformers checks sizes that are unused.
            continue
        assert_same_logprobs("model", model, key)
        followed += 1
    assert followed > 15


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {}),
        ("mistral", {"attention_factor": 1.5}),
        ("qwen2", {"beta_fast": 2, "beta_slow": 0.5, "truncate": False}),
        ("qwen3", {"mscale": 3, "mscale_all_dim": 0.5}),
        ("granite", {"factor": 0.5}),
        ("gemma3", {}),
    ],
)
def test_yarn(family, rope):
    config = config_in(MODELS / family) | {"head_dim": 16, "rope_scaling": YARN | rope}
    assert_same_logprobs("model", make_model(config))


def test_yarn_lengthens_the_context():
    config = config_in(shared("configs/Qwen3-8B"))
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    Path("config.json").write_text(json.dumps(config | {"rope_scaling": rope}))
    assert row("info", "config.json")["context"] == 131072


@pytest.mark.parametrize("change", [{"num_local_experts": 4}, {"layer_types": None}])
def test_granite_with_experts_or_mamba_is_refused(change):
    Path("config.json").write_text(json.dumps(config_in(MODELS / "granite4") | change))
    refused(list(change), "info", "config.json")


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "granite4"])
def test_a_loaded_config_is_written_back(family):
    config = config_in(MODELS / family) | {"task_specific_params": {"mine": [1, "é"]}}
    make_model(config | {"auto_map": {"AutoConfig": "own.Config"}})
    run("train", init_from="model", **ONE_STEP)
    run("export", m="out/last", o="exported")
    for folder in ("out/last", "exported"):
        saved = config_in(folder)
        assert {key: saved[key] for key in config} == config
        assert "auto_map" not in saved


def test_a_longer_context_keeps_its_rotation():
    rope = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
    model = make_model(
        config_in(MODELS / "llama") | {"max_position_embeddings": 8, "rope_scaling": rope}
    )
    run("train", init_from="model", learning_rate=0, **ONE_STEP)
    assert config_in("out/last")["max_position_embeddings"] == 16
    assert load("out/last")(IDS).logits.equal(model(IDS).logits)
