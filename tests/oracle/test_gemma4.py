"""Gemma 4, small and large, as it is published: beside other parts, and with its chat template."""

import json
from pathlib import Path

import gemma
import pytest
from chats import turns, write_records
from families import (
    IDS,
    ONE_STEP,
    YARN,
    assert_same_logprobs,
    config_in,
    is_followed,
    load,
    make_model,
    numbers_and_switches_changed,
)
from gemma import VOCAB_SIZE, assert_carried, tensors_in
from llama_cpp import ask, needs_llama_cpp
from ollama import Ollama, needs_ollama
from program import HAS_MPI, MODELS, metrics, mpirun, refused, row, run, shared

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

LOCAL, GLOBAL = "sliding_attention", "full_attention"
LARGE = {"hidden_size": 32, "intermediate_size": 32, "enable_moe_block": False}
LARGE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
LARGE |= {"head_dim": 16, "global_head_dim": 32, "sliding_window": 4}
LARGE |= {"num_hidden_layers": 6, "layer_types": [LOCAL, LOCAL, GLOBAL] * 2}
LARGE |= {"max_position_embeddings": 256, "final_logit_softcapping": 6.0, "dtype": "float32"}
SMALL = LARGE | {"attention_k_eq_v": False, "hidden_size_per_layer_input": 16}
SMALL |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
SIZES = {"small": SMALL, "large": LARGE}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
AUDIO |= {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8}
MARKERS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]
each_size = pytest.mark.parametrize("size", SIZES)


def text_config(size, vocab_size=37, **changes):
    """A real one, with small sizes and no experts."""
    real = config_in(shared("configs/gemma-4-26B-A4B"))["text_config"]
    rows = {"vocab_size": vocab_size, "vocab_size_per_layer_input": vocab_size}
    return real | SIZES[size] | rows | changes


def make_whole_model(size, **changes):
    """The small models also hear."""
    config = config_in(shared("configs/gemma-4-26B-A4B"))
    config |= {"text_config": text_config(size, **changes), "dtype": "float32"}
    config["vision_config"] |= VISION
    model = make_model(config | {"audio_config": AUDIO if size == "small" else None})
    Path("model/preprocessor_config.json").write_text(gemma.PROCESSOR)
    return model


def add_tokenizer(template="google-gemma-4-31B-it"):
    return gemma.add_tokenizer(MARKERS, template)


@each_size
def test_the_other_parts_and_the_layers_scales_go_through_training(size):
    model = make_whole_model(size)
    assert_same_logprobs("model", model)
    assert row("info", "model")["parameters"] == model.model.language_model.num_parameters()
    assert "no place" not in run("train", init_from="model", **ONE_STEP).err
    trained = assert_carried("out/last")
    assert not trained(IDS).logits.allclose(model(IDS).logits, atol=1e-3)
    assert_same_logprobs("out/last", trained)
    before, after = tensors_in("model"), tensors_in("out/last")
    scales = [name for name in before if name.endswith("layer_scalar")]
    assert len(scales) == 6
    assert all(after[name] == before[name] != 1 for name in scales)


def test_the_unused_keys_of_layers_that_share_are_passed_over():
    model = make_whole_model("small")
    tensors = tensors_in("model")
    for module in ("k_proj", "v_proj", "k_norm"):
        name = f"model.language_model.layers.{{}}.self_attn.{module}.weight"
        tensors[name.format(4)] = tensors[name.format(0)].clone()
    safetensors.save_file(tensors, "model/model.safetensors", {"format": "pt"})
    assert "no place" not in run("sample", m="model", p="3", k=1).err
    assert_same_logprobs("model", model)


def test_an_adapter_of_the_text_model_loads_in_peft_and_merges(recwarn):
    make_whole_model("small")
    run("train", init_from="model", lora_rank=4, **ONE_STEP | {"max_iters": 3})
    adapted = peft.PeftModel.from_pretrained(load("model"), "out/last").eval()
    assert not [w for w in recwarn if "missing" in str(w.message)]
    assert_same_logprobs("out/last", adapted)
    run("export", m="out/last", o="merged")
    merged = assert_carried("merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("template", ["google-gemma-4-31B-it", "google-gemma-4-31B-it-interleaved"])
def test_only_the_models_turns_count_and_an_image_is_refused(template):
    model = make_whole_model("small", vocab_size=VOCAB_SIZE)
    gemma.assert_only_replies_count(model, add_tokenizer(template), "<|turn>model\n", "<turn|>")


def test_packed_conversations_do_not_see_each_other():
    make_whole_model("small", vocab_size=VOCAB_SIZE)
    add_tokenizer()
    chats = [turns("the cat", "sat on a dog"), turns("a", "ran"), turns("and the", "cat sat")]
    write_records("chats.jsonl", [{"messages": chat} for chat in chats])
    keys = {"dataset": "chats.jsonl", "block_size": 128, "examples_per_update": 3}
    assert "in 1 row" in run("train", init_from="model", **ONE_STEP | keys).err
    alone = []
    for chat in chats:
        write_records("one.jsonl", [{"messages": chat}])
        alone.append(row("eval", m="model", data="one.jsonl"))
    expected = sum(one["loss"] * one["tokens"] for one in alone) / sum(o["tokens"] for o in alone)
    assert metrics("out", "loss") == pytest.approx([expected], abs=1e-4)


def test_both_embeddings_grow_for_a_new_templates_tokens():
    make_model(text_config("small", vocab_size=331))
    add_tokenizer()
    write_records("chats.jsonl", [{"messages": turns("the cat", "sat")}])
    keys = {"dataset": "chats.jsonl", "block_size": 64, "chat_template": "chatml"}
    run("train", init_from="model", **ONE_STEP | keys)
    saved = load("out/last").config
    assert saved.vocab_size == saved.vocab_size_per_layer_input > 331


@needs_llama_cpp
@each_size
def test_llama_cpp_gives_the_same_greedy_text_past_the_window(size):
    make_whole_model(size, vocab_size=VOCAB_SIZE)
    gemma.assert_same_greedy_text_in_llama_cpp(add_tokenizer())


@needs_ollama
def test_ollama_has_the_same_tokens_and_prediction(tmp_path_factory):
    """Within the window. Past it, Ollama differs from transformers and llama.cpp."""
    make_whole_model("small", vocab_size=VOCAB_SIZE, sliding_window=64)
    add_tokenizer()
    assert "its own template" in run("export", m="model", o="model.gguf", weights="float32").err
    prompt = "<|turn>user\nthe cat sat<turn|>\n<|turn>model\n"
    ours = row("sample", m="model", p=prompt, k=1, temperature=0)
    with Ollama(tmp_path_factory.mktemp("ollama")) as ollama:
        ollama.command("create", "mine", "-f", "model.Modelfile")
        keys = {"model": "mine", "raw": True, "stream": False, "logprobs": True}
        options = {"temperature": 0, "num_predict": 1, "num_thread": 1}
        theirs = ask(ollama.port, "/api/generate", prompt=prompt, options=options, **keys)
    assert theirs["prompt_eval_count"] == len(ours["prompt_ids"])
    assert theirs["logprobs"][0]["logprob"] == pytest.approx(ours["logprobs"][0], abs=0.01)


@pytest.mark.parametrize(
    ("word", "change"),
    [("attention_bias", {"attention_bias": True}), ("shared_layers", {"num_kv_shared_layers": 2})],
)
def test_what_llama_cpp_would_run_otherwise_is_not_exported(word, change):
    make_model(text_config("small", **change))
    refused(word, "export", m="model", o="model.gguf")


@each_size
@pytest.mark.parametrize("keys", gemma.NARROW_TRAINING)
def test_it_trains_from_blocks_and_in_fp8(size, keys):
    gemma.assert_trains(make_model(text_config(size)), keys)


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI")
@pytest.mark.parametrize(
    ("size", "tensor", "pipeline", "keys"),
    [
        ("small", 2, 2, {"recompute": True}),
        ("small", 4, 1, {"lora_rank": 4}),
        ("small", 1, 2, {"dropout": 0.1, "offload": "host"}),
        ("large", 2, 2, {"lora_rank": 4}),
    ],
)
def test_ranks_train_the_same(size, tensor, pipeline, keys):
    make_model(text_config(size))
    keys = ONE_STEP | {"init_from": "model", "max_iters": 3, "learning_rate": 1e-3} | keys
    run("train", **keys | {"out_dir": "one"})
    layout = {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    run("train", prefix=mpirun(tensor * pipeline), **keys, **layout)
    for key in ("loss", "grad_norm"):
        assert metrics("out", key) == pytest.approx(metrics("one", key), rel=1e-4), key


def test_biases_train_as_in_transformers():
    model = make_model(text_config("small", attention_bias=True, attention_k_eq_v=True))
    model(IDS, labels=IDS).loss.backward()
    plain = {"optimizer": "sgd", "learning_rate": 1, "decay_lr": False, "grad_clip": 0}
    run("train", init_from="model", weight_decay=0, **ONE_STEP | plain)
    after = tensors_in("out/last")
    for name, p in model.named_parameters():
        torch.testing.assert_close(p - after[name], p.grad, atol=1e-4, rtol=1e-3, msg=name)


def test_layers_that_share_keys_stay_on_one_stage():
    refused(["share", "lower it to 2"], "info", MODELS / "gemma4_small", pipeline_parallel=3)


def rotations(local=None, **changes):
    usual = text_config("large")["rope_parameters"]
    return {LOCAL: local or usual[LOCAL], GLOBAL: usual[GLOBAL] | changes}


def other_values():
    """For keys that are not numbers or switches, or that the real config lacks."""
    yield from (("hidden_activation", name) for name in ("silu", "gelu"))
    yield from (("use_bidirectional_attention", kind) for kind in ("all", None))
    yield from (("layer_types", kinds) for kinds in (None, [GLOBAL, LOCAL] * 3, [GLOBAL] * 6))
    yield "final_logit_softcapping", None
    yield "num_global_key_value_heads", None
    yield "num_kv_shared_layers", 5
    yield "rope_scaling", YARN
    yield "rope_parameters", None
    yield "rope_parameters", rotations(partial_rotary_factor=0.4, factor=3.0, rope_theta=30.0)
    yield "rope_parameters", rotations(rope_type="default")
    yield "rope_parameters", rotations(YARN | {"rope_theta": 50.0})
    yield "per_layer_config", {}
    yield "per_layer_config", {"2": {"head_dim": 8}, "05": {"head_dim": 8}}
    yield "per_layer_config", {"2": {"head_dim": 8}}
    yield "per_layer_config", {"2": {"intermediate_size": 8}}


@each_size
def test_each_key_of_the_real_config_is_followed_or_refused(size):
    real = text_config(size)
    changes = [*numbers_and_switches_changed(real), *other_values()]
    tied = {"num_hidden_layers": "layer_types", "layer_types": "num_kv_shared_layers"}
    assert sum(is_followed(real | {k: value}, k, tied.get(k, k)) for k, value in changes) > 30


def test_no_key_of_the_other_parts_changes_the_text_model():
    make_whole_model("large")
    real = config_in("model")
    assert all(is_followed(real | {k: value}, k) for k, value in numbers_and_switches_changed(real))


def test_info_gives_the_cache_of_each_kind_of_layer():
    """The 31B model's shapes."""
    sizes = {"num_hidden_layers": 60, "layer_types": None, "hidden_size": 5376}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
    real = config_in(shared("configs/gemma-4-26B-A4B"))["text_config"]
    Path("config.json").write_text(json.dumps(real | sizes | {"enable_moe_block": False}))
    gib = row("info", "config.json", block_size=131072, dtype="float32", device="cpu")["cache_gib"]
    least = 2 * 4 * (10 * 4 * 512 * 131072 + 50 * 16 * 256 * 1024) / 2**30
    assert least < gib < 1.1 * least
