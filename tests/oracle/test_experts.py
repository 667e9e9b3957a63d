"""Mixtures of experts: Qwen3's, gpt-oss and Gemma 4's."""

import json
from pathlib import Path

import finished
import gemma
import pytest
from chats import write_records
from families import (
    IDS,
    ONE_STEP,
    assert_same_logprobs,
    config_in,
    is_followed,
    load,
    make_model,
    numbers_and_switches_changed,
)
from finished import PLAIN_SGD, VOCAB_SIZE
from gemma import tensors_in
from llama_cpp import add_letters, logprobs_in_llama_cpp, needs_llama_cpp
from program import HAS_MPI, metrics, refused, row, run, shared, weights

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"vocab_size": 37, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"max_position_embeddings": 256, "pad_token_id": None, "eos_token_id": None}
QWEN = SIZES | {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2}
QWEN |= {"moe_intermediate_size": 32, "norm_topk_prob": True}
OSS = SIZES | {"model_type": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 3}
OSS |= {"intermediate_size": 64, "sliding_window": 4}
GEMMA = SIZES | {"model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 6}
GEMMA |= {"top_k_experts": 2, "moe_intermediate_size": 32, "global_head_dim": 16}
GEMMA |= {"hidden_size_per_layer_input": 0, "sliding_window": 4}
FAMILIES = {"qwen": QWEN, "oss": OSS, "gemma": GEMMA}
each_family = pytest.mark.parametrize("family", FAMILIES)


def make_family(family, **changes):
    """Some of gpt-oss's gates and values are past its limit."""
    model = make_model(FAMILIES[family] | changes)
    if family == "oss":
        change_tensors(lambda name, x: 12 * x if name.endswith("gate_up_proj_bias") else x)
        model = load("model")
    return model


def change_tensors(change):
    tensors = {name: change(name, x) for name, x in tensors_in("model").items()}
    safetensors.save_file(tensors, "model/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "changes", "keys"),
    [
        *[(family, {}, {}) for family in FAMILIES],
        *[(family, {}, {"recompute": True}) for family in FAMILIES],
        ("qwen", {"norm_topk_prob": False, "num_hidden_layers": 3, "mlp_only_layers": [1]}, {}),
        (
            "qwen",
            {"decoder_sparse_step": 2, "num_experts_per_tok": 6},
            {},
        ),  # Each gets every token.
        ("qwen", {"num_experts": 70, "num_experts_per_tok": 1}, {}),  # Most get none.
    ],
)
def test_logits_and_gradients_are_transformers(family, changes, keys, device):
    model = make_family(family, **changes)
    assert_same_logprobs("model", model, device=device)
    assert row("info", "model")["parameters"] == model.num_parameters()
    finished.assert_same_gradients(model, device=device, **keys)
    assert_same_logprobs("out/last", load("out/last"), tolerance=2e-3, device=device)


def test_experts_are_read_apart_and_fused():
    model = make_family("qwen")
    assert "model.layers.0.mlp.experts.5.up_proj.weight" in tensors_in("model")
    run("export", m="model", o="fused")
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in("fused")
    assert load("fused")(IDS).logits.equal(model(IDS).logits)
    assert_same_logprobs("fused", model)
    tensors = tensors_in("model")
    del tensors["model.layers.1.mlp.experts.4.up_proj.weight"]
    safetensors.save_file(tensors, "model/model.safetensors", {"format": "pt"})
    refused("experts.4.up_proj", "sample", m="model", p="3")


def publish_in_mxfp4(**changes):
    """Returns the model with the weights that transformers makes of those blocks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = make_model(OSS | changes)
    tensors = tensors_in("model")
    for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    safetensors.save_file(tensors, "model/model.safetensors", {"format": "pt"})
    config = OSS | changes | {"quantization_config": {"quant_method": "mxfp4"}}
    Path("model/config.json").write_text(json.dumps(config))
    return model


def test_mxfp4_gives_the_same_numbers_and_trains(device):
    model = publish_in_mxfp4()
    assert_same_logprobs("model", model, device=device)
    finished.assert_same_gradients(model, device=device)
    assert "quantization_config" not in config_in("out/last")
    run("export", m="model", o="floats", weights="float32")
    assert all(p.equal(model.get_parameter(name)) for name, p in load("floats").named_parameters())
    keys = ONE_STEP | {"lora_rank": 4, "lora_targets": "q_proj,experts", "max_iters": 3}
    for name in ("model", "floats"):
        run(
            "train",
            init_from=name,
            **keys | {"out_dir": f"on_{name}", "dtype": "float32", "device": device},
        )
    for key in ("loss", "grad_norm"):
        assert metrics("on_model", key) == pytest.approx(metrics("on_floats", key), rel=1e-4)


def test_damaged_mxfp4_is_refused():
    publish_in_mxfp4()
    change_tensors(lambda name, x: x[:, :-1].clone() if name.endswith("down_proj_scales") else x)
    refused("does not fit its bytes or its scales", "sample", m="model", p="3")


@each_family
def test_the_default_adapter_is_of_attention(family):
    make_family(family)
    config = finished.assert_adapter_is_pefts()
    assert config["target_modules"] == ["k_proj", "o_proj", "q_proj", "v_proj"]
    assert "target_parameters" not in config


@each_family
@pytest.mark.parametrize("targets", ["q_proj,experts", "experts.down_proj"])
def test_an_adapter_of_experts_is_pefts(family, targets, device):
    make_family(family)
    assert (
        "experts.down_proj"
        in finished.assert_adapter_is_pefts(targets, device)["target_parameters"]
    )


def test_what_an_adapter_of_experts_cannot_do_is_refused():
    make_family("qwen")
    keys = ONE_STEP | {"init_from": "model", "lora_rank": 4, "lora_targets": "experts"}
    refused("lora_dropout", "train", lora_dropout=0.1, **keys)
    refused(["gate_proj", "experts"], "train", **keys | {"lora_targets": "gate_proj"})
    run("train", **keys | {"lora_targets": "q_proj"})
    Path("out/last/backspool.json").unlink()
    file = Path("out/last/adapter_model.safetensors")
    older = "base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight"
    safetensors.save_file(safetensors.load(file.read_bytes()) | {older: torch.ones(4, 32)}, file)
    refused("experts.0", "sample", m="out/last", p="3")


@pytest.mark.parametrize("recompute", [False, True])
def test_the_balancing_loss_is_transformers_over_real_tokens(recompute, device):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    model = make_family("qwen", vocab_size=VOCAB_SIZE, num_hidden_layers=3, mlp_only_layers=[1])
    tokenizer = finished.add_tokenizer()
    write_records("chats.jsonl", [{"messages": chat} for chat in finished.CHATS])
    keys = ONE_STEP | PLAIN_SGD | {"dataset": "chats.jsonl", "block_size": 128, "device": device}
    keys |= {"examples_per_update": 3, "recompute": recompute, "init_from": "model"}
    run("train", **keys | {"out_dir": "without"})
    run("train", router_loss=3, **keys)
    inputs = [tokenizer.apply_chat_template(chat)["input_ids"][:-1] for chat in finished.CHATS]
    each = [model(torch.tensor([ids]), output_router_logits=True).router_logits for ids in inputs]
    logits = tuple(torch.cat(layer) for layer in zip(*each, strict=True))
    loss = load_balancing_loss_func(logits, 6, 2)
    assert metrics("out", "router_loss") == pytest.approx([loss.item()], rel=1e-5)
    assert metrics("out", "loss") == metrics("without", "loss")
    counts = [layer.topk(2).indices.flatten().bincount(minlength=6) for layer in logits]
    load_of_busiest = sum(6 * count.max() / count.sum() for count in counts) / 2
    assert metrics("out", "expert_load") == pytest.approx([load_of_busiest.item()], rel=1e-5)
    (3 * loss).backward()
    before = load("without/last")
    for ours, theirs in zip(before.parameters(), model.parameters(), strict=True):
        ours.grad = theirs.grad
    finished.assert_steps_down_the_gradient(before, load("out/last"))


@pytest.mark.parametrize("keys", [{}, {"optimizer": "muon"}, {"state_dtype": "bfloat16"}])
def test_a_new_model_learns_and_resumes(tiny, keys, device):
    keys = keys | {"model": "qwen3_moe", "n_expert": 6, "device": device}
    run("train", tiny, **keys)
    losses = metrics("out", "loss")
    assert losses[-1] < losses[0] - 0.3
    config = load("out/last").config
    assert (config.num_experts, config.num_experts_per_tok) == (6, 2)
    assert 2 * config.moe_intermediate_size == config.intermediate_size
    assert "router_loss: 0.01" in Path("out/config.yaml").read_text()
    assert "expert_load" in Path("out/log.txt").read_text()
    if device == "cpu":
        run(
            "train", tiny, out_dir="halves", max_iters=10, lr_decay_iters=20, warmup_iters=2, **keys
        )
        run("train", tiny, "--resume", out_dir="halves", threads=1, **keys)
        assert weights("halves") == weights("out")


def test_a_sweep_gives_each_family_its_own_keys(tiny):
    refused(["llama", "n_expert"], "train", tiny, model="llama", n_expert=4)
    refused("n_expert_used", "train", tiny, model="qwen3_moe", n_expert=2, n_expert_used=3)
    tiny.write_text(tiny.read_text() + "n_expert: 4\nsweep:\n  model: [qwen3, qwen3_moe]\n")
    run("sweep", tiny, max_iters=2)
    assert "active_parameters" in Path("out/results.csv").read_text()
    assert Path("out/report.md").read_text().count(" active)") == 1


@each_family
@pytest.mark.parametrize("keys", [*gemma.NARROW_TRAINING, {"offload": "host"}])
def test_it_trains_from_blocks_in_fp8_and_offloaded(family, keys):
    gemma.assert_trains(make_model(FAMILIES[family]), keys)


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI")
@pytest.mark.parametrize(
    ("family", "tensor", "pipeline", "keys"),
    [
        ("qwen", 4, 1, {"router_loss": 1, "optimizer": "muon"}),
        ("oss", 2, 2, {"recompute": True}),
        ("oss", 1, 1, {"batch_size": 3, "shard_optimizer": True}),
        ("oss", 2, 1, {"lora_rank": 4, "lora_targets": "o_proj,experts"}),
        ("gemma", 2, 1, {}),
    ],
)
def test_ranks_train_the_same(family, tensor, pipeline, keys):
    make_family(family)
    finished.assert_ranks_train_the_same(tensor, pipeline, **keys)


@needs_llama_cpp
@each_family
def test_llama_cpp_gives_the_same_greedy_text(family):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
    make_family(family, vocab_size=VOCAB_SIZE, **{"rope_scaling": yarn} if family == "oss" else {})
    finished.assert_same_greedy_text_in_llama_cpp(finished.add_tokenizer())


def test_a_gguf_keeps_mxfp4():
    gguf = pytest.importorskip("gguf")
    publish_in_mxfp4()
    run("export", m="model", o="model.gguf", weights="float16")
    run("export", m="model", o="wide.gguf", weights="float32")
    wide = {tensor.name: tensor.data for tensor in gguf.GGUFReader("wide.gguf").tensors}
    experts = [t for t in gguf.GGUFReader("model.gguf").tensors if t.name.endswith("_exps.weight")]
    assert [tensor.tensor_type.name for tensor in experts] == ["MXFP4"] * 6
    for tensor in experts:
        assert (gguf.dequantize(tensor.data, tensor.tensor_type) == wide[tensor.name]).all()


@needs_llama_cpp
def test_llama_cpp_runs_the_mxfp4():
    """It rounds the experts' inputs to 8 bits, which can tip a close choice either way on another
    processor. So every expert is used, and the tokens are given."""
    model = publish_in_mxfp4(num_experts_per_tok=6, rope_scaling={"rope_type": "default"})
    add_letters("model")
    run("export", m="model", o="model.gguf", weights="float16")
    found = logprobs_in_llama_cpp("model.gguf", IDS[0].tolist())
    likeliest, ids = model(IDS).logits[0].log_softmax(1).max(1, keepdim=True)
    assert (found.gather(1, ids) - likeliest).abs().max() < 0.15


def test_what_llama_cpp_would_run_otherwise_is_not_exported():
    for word, change in [("norm_topk_prob", False), ("mlp_only_layers", [0])]:
        make_model(QWEN | {word: change})
        refused("qwen3moe cannot have", "export", m="model", o="model.gguf")


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("Qwen3-30B-A3B", 30.53, 3.35),
        ("gpt-oss-20b", 20.91, 4.19),
        ("gemma-4-26B-A4B", 25.23, 3.82),
    ],
)
def test_info_reads_the_real_configs(name, billions, active):
    info = row("info", shared(f"configs/{name}"), device="cpu")
    assert info["parameters"] / 1e9 == pytest.approx(billions, abs=0.01)
    assert info["active_parameters"] / 1e9 == pytest.approx(active, abs=0.01)
    assert name != "gpt-oss-20b" or info["peak_gib"] < 15


@pytest.mark.parametrize(("name", "tiny"), [("Qwen3-30B-A3B", QWEN), ("gpt-oss-20b", OSS)])
def test_each_key_of_the_real_config_is_followed_or_refused(name, tiny):
    real = config_in(shared(f"configs/{name}")) | tiny | {"layer_types": None}
    real |= {"bos_token_id": None, "torch_dtype": "float32"}
    real.pop("quantization_config", None)
    changes = [*numbers_and_switches_changed(real), ("hidden_act", "gelu")]
    assert sum(is_followed(real | {k: value}, k) for k, value in changes) > 15
