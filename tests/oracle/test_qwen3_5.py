"""Qwen3.5, dense and with experts, as it is published: beside a vision tower and an extra layer."""

import json
from pathlib import Path

import finished
import gemma
import pytest
from chats import turns, write_records
from families import (
    ONE_STEP,
    YARN,
    assert_same_logprobs,
    config_in,
    is_followed,
    load,
    make_model,
    numbers_and_switches_changed,
)
from finished import VOCAB_SIZE
from gemma import tensors_in
from llama_cpp import needs_llama_cpp
from program import HAS_MPI, metrics, refused, row, rows, run, shared

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

DENSE = {"model_type": "qwen3_5_text", "vocab_size": 37, "hidden_size": 32, "intermediate_size": 32}
DENSE |= {"num_hidden_layers": 4, "full_attention_interval": 2, "max_position_embeddings": 256}
DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
DENSE |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
DENSE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# A random head's output is now and then nearly 0. Under the usual epsilon, its norm would magnify
# rounding so much that transformers would not agree with itself.
DENSE |= {"rms_norm_eps": 1e-3}
SPARSE = DENSE | {"model_type": "qwen3_5_moe_text", "num_experts": 6, "num_experts_per_tok": 2}
SPARSE |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
KINDS = {"dense": DENSE, "sparse": SPARSE}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}
each_kind = pytest.mark.parametrize("kind", KINDS)


def make_kind(kind, **changes):
    return make_model(KINDS[kind] | changes)


@pytest.mark.parametrize(
    ("kind", "changes", "keys"),
    [
        ("dense", {}, {}),
        ("sparse", {}, {"recompute": True}),
        (
            "dense",
            {"linear_key_head_dim": 20, "linear_conv_kernel_dim": 2, "attention_bias": True},
            {},
        ),
        ("dense", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, {}),
    ],
)
def test_logits_and_gradients_are_transformers(kind, changes, keys, device):
    model = make_kind(kind, **changes)
    assert_same_logprobs("model", model, device=device)
    assert row("info", "model")["parameters"] == model.num_parameters()
    finished.assert_same_gradients(model, device=device, **keys)


def test_a_long_prompt_is_read_in_several_passes(device):
    model = make_kind("dense", max_position_embeddings=1024)
    ids = torch.randint(37, (700,))
    keys = {"p": " ".join(map(str, ids.tolist())), "k": 6, "temperature": 0, "dtype": "float32"}
    ours = row("sample", "--ignore-eos", m="model", device=device, **keys)
    logits = model(torch.cat([ids, torch.tensor(ours["ids"][:-1])])[None]).logits[0, -6:]
    assert ours["logprobs"] == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-3)


@each_kind
def test_packed_conversations_are_each_as_alone(kind, device):
    finished.assert_packed_as_alone(make_kind(kind, vocab_size=VOCAB_SIZE), device)


@each_kind
def test_its_adapter_is_pefts(kind):
    make_kind(kind)
    targets = finished.assert_adapter_is_pefts()["target_modules"]
    assert {"in_proj_qkv", "in_proj_a", "q_proj"} < set(targets)
    assert ("gate_proj" in targets) == (kind == "dense")


def test_an_adapter_may_save_any_norm(device):
    settings = {"target_modules": ["o_proj"], "modules_to_save": ["linear_attn.norm", "q_norm"]}
    adapted = peft.get_peft_model(make_kind("dense"), peft.LoraConfig(**settings)).eval()
    for name, p in adapted.named_parameters():
        if "modules_to_save" in name:
            p.data += torch.randn_like(p) / 4
    adapted.save_pretrained("first")
    finished.assert_adapter_trains_on_and_merges("first", device)


@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Qwen3.5-35B-A3B"])
def test_the_vision_tower_and_the_extra_layer_are_carried(name):
    import transformers

    config = config_in(shared(f"configs/{name}"))
    tiny = SPARSE if "A3B" in name else DENSE
    config["text_config"] |= tiny | {"layer_types": None, "dtype": "float32", "eos_token_id": None}
    config["vision_config"] |= VISION
    make_model(config)
    whole = transformers.AutoModelForImageTextToText
    whole.from_config(transformers.AutoConfig.from_pretrained("model")).save_pretrained("model")
    extra = {"mtp.fc.weight": torch.randn(32, 64).bfloat16()}
    safetensors.save_file(tensors_in("model") | extra, "model/model.safetensors", {"format": "pt"})
    assert "no place" not in run("train", init_from="model", **ONE_STEP).err
    before, after = tensors_in("model"), tensors_in("out/last")
    others = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    assert len(others) > 10
    assert all(after[name].equal(before[name]) for name in others)
    trained, report = whole.from_pretrained("out/last", output_loading_info=True)
    assert not report["missing_keys"]
    assert_same_logprobs("out/last", trained)


def test_only_replies_count_under_the_real_template():
    model = make_kind("dense", vocab_size=VOCAB_SIZE)
    tokenizer = finished.add_tokenizer(shared("chat_templates/Qwen3.5-4B.jinja").read_text())
    chat = turns("the cat", "sat on")
    write_records("chats.jsonl", [{"messages": chat}])
    ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
    scores = row("eval", m="model", data="chats.jsonl")
    count = scores["tokens"]
    assert tokenizer.decode(ids[-count:]).endswith("sat on<|im_end|>")
    assert "assistant" not in tokenizer.decode(ids[-count:])
    loss = torch.nn.functional.cross_entropy(
        model(ids[None]).logits[0, -count - 1 : -1], ids[-count:]
    )
    assert scores["loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("keys", [{}, {"optimizer": "muon", "init_style": "modern"}])
def test_a_new_model_learns(tiny, keys, device):
    refused("attention_interval", "train", tiny, model="qwen3_5")
    run("train", tiny, model="qwen3_5", attention_interval=2, device=device, **keys)
    losses = metrics("out", "loss")
    assert losses[-1] < losses[0] - 0.3
    assert load("out/last").config.layer_types == ["linear_attention", "full_attention"]


def test_grpo_learns_from_what_it_drew(device):
    """Its rows hold a group's prompt once."""
    make_kind("sparse", vocab_size=VOCAB_SIZE)
    finished.add_tokenizer()
    write_records("prompts.jsonl", [{"prompt": "the cat sat on a dog " * n} for n in range(1, 7)])
    Path("reward.sh").write_text("while read -r line; do echo ${#line}; done")
    keys = {"dataset": "prompts.jsonl", "reward_command": "sh reward.sh", "max_new_tokens": 9}
    keys |= {"examples_per_update": 3, "num_generations": 3, "block_size": 128, "max_iters": 2}
    run("train", init_from="model", **ONE_STEP | keys | {"dtype": "float32", "device": device})
    assert max(metrics("out", "logprob_gap")) < 1e-4
    assert min(metrics("out", "grad_norm")) > 0


def test_dpo_has_the_gradient_of_each_reply_alone():
    model = make_kind("dense", vocab_size=VOCAB_SIZE)
    tokenizer = finished.add_tokenizer()
    pairs = [("the cat sat", "on a dog", "and ran"), ("a dog", "ran", "sat on the cat")]
    write_records(
        "pairs.jsonl", [dict(zip(("prompt", "chosen", "rejected"), p, strict=True)) for p in pairs]
    )

    def logprob(prompt, reply):
        chat = turns(prompt, reply)
        start = len(
            tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        )
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        logits = model(ids[None]).logits[0, start - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum")

    margins = torch.stack([logprob(p, good) - logprob(p, bad) for p, good, bad in pairs])
    (-torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach()))).mean().backward()
    keys = {"dataset": "pairs.jsonl", "block_size": 128, "examples_per_update": 2}
    run("train", init_from="model", **ONE_STEP | finished.PLAIN_SGD | keys)
    finished.assert_steps_down_the_gradient(model, load("out/last"))


def test_speculation_and_samples_of_one_prompt_change_no_token(device):
    make_kind("dense")
    keys = {"m": "model", "p": "3 7 1 " * 9, "k": 60, "temperature": 0, "dtype": "float32"}
    plain = row("sample", "--ignore-eos", device=device, **keys)
    for other in rows("sample", "--ignore-eos", speculate=4, n=3, device=device, **keys):
        assert other["ids"] == plain["ids"]
        assert other["logprobs"] == pytest.approx(plain["logprobs"], abs=1e-3)


@each_kind
@pytest.mark.parametrize("keys", gemma.NARROW_TRAINING)
def test_it_trains_from_blocks_and_in_fp8(kind, keys):
    # With routers' choices and more layers, FP8 moves this loss by up to 8% in PyTorch too.
    steady = {"num_experts_per_tok": 6, "num_hidden_layers": 2}
    gemma.assert_trains(make_kind(kind, **steady if kind == "sparse" else {}), keys)


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI")
@pytest.mark.parametrize(
    ("kind", "tensor", "pipeline", "keys"),
    [
        ("dense", 4, 1, {}),
        ("dense", 2, 2, {"lora_rank": 4}),
        ("dense", 1, 4, {}),
        ("sparse", 2, 1, {}),
    ],
)
def test_ranks_train_the_same(kind, tensor, pipeline, keys):
    make_kind(kind)
    finished.assert_ranks_train_the_same(tensor, pipeline, **keys)


@needs_llama_cpp
@each_kind
def test_llama_cpp_gives_the_same_greedy_text(kind):
    make_kind(kind, vocab_size=VOCAB_SIZE)
    finished.assert_same_greedy_text_in_llama_cpp(finished.add_tokenizer())


@pytest.mark.parametrize(("name", "billions"), [("Qwen3.5-9B", 8.95), ("Qwen3.5-35B-A3B", 34.66)])
def test_each_key_of_the_real_config_is_followed_or_refused(name, billions):
    folder = shared(f"configs/{name}")
    assert row("info", folder, device="cpu")["parameters"] / 1e9 == pytest.approx(
        billions, abs=0.01
    )
    real = config_in(folder)["text_config"] | (SPARSE if "A3B" in name else DENSE)
    real |= {"layer_types": None, "dtype": "float32", "eos_token_id": None}
    rope = real["rope_parameters"]
    changes = [*numbers_and_switches_changed(real), ("hidden_act", "gelu")]
    changes += [("rope_parameters", rope | {k: v}) for k, v in numbers_and_switches_changed(rope)]
    changes += [("layer_types", ["full_attention", "linear_attention"] * 2)]
    assert sum(is_followed(real | {k: value}, k) for k, value in changes) > 20


def test_a_model_with_no_attention_is_refused():
    Path("config.json").write_text(json.dumps(DENSE | {"full_attention_interval": 5}))
    refused("full_attention_interval", "info", "config.json")
