"""GGUF files: their weights as the `gguf` package reads them, and as llama.cpp runs them."""

import resource
import shutil
from pathlib import Path

import pytest
from families import YARN
from llama_cpp import add_letters, logprobs_in_llama_cpp, needs_llama_cpp, serving
from program import FAMILIES, MODELS, prose, refused, row, run, shared

gguf = pytest.importorskip("gguf")
torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
STRETCHED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0}
STRETCHED |= {"high_freq_factor": 3.0, "original_max_position_embeddings": 32}


def keys_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def tensors_of(file):
    """Each one's type and values, by name."""
    return {
        t.name: (t.tensor_type.name, torch.tensor(gguf.dequantize(t.data, t.tensor_type)))
        for t in gguf.GGUFReader(file).tensors
    }


def make_model(family, **changes):
    """Wide enough for blocks, but for the MLP's way down."""
    sizes = {"vocab_size": 37, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 40, "bos_token_id": None, "eos_token_id": None}
    rotary = {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"n_inner": 40} if family == "gpt2" else rotary
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, initializer_range=0.1, **sizes | changes)
    model = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for p in model.parameters():
        if p.dim() == 1:
            p += torch.randn_like(p) / 10
    model.save_pretrained("model")
    return model


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_each_familys_logits(family):
    shutil.copytree(MODELS / family, "model")
    add_letters("model")
    notes = run("export", m="model", o="model.gguf", weights="float32").err
    keys = keys_of("model.gguf")
    context = keys[keys["general.architecture"] + ".context_length"]
    assert context == {"mistral": 5, "qwen2": 4}.get(family, 40)
    assert ("sliding window" in notes) == (context < 40)
    assert ("GELU" in notes) == (family == "gpt2_low")
    expected = safetensors.load_file("model/expected.safetensors")
    logits = expected["logits"][0, :context]
    found = logprobs_in_llama_cpp("model.gguf", expected["ids"][0, : len(logits)].int().tolist())
    # llama.cpp looks GELU up in a table of float16.
    assert (found - logits.log_softmax(1)).abs().max() < (
        3e-3 if family.startswith(("gpt2", "gemma")) else 1e-4
    )


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes", "weights", "tolerance"),
    [
        ("qwen2", {}, "float32", 1e-4),
        ("qwen2", {"head_dim": 8}, "float32", 1e-4),
        ("qwen2", {"rope_parameters": STRETCHED}, "float32", 1e-4),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, "float32", 1e-4),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}, "float32", 1e-4),
        ("qwen2", {"rope_parameters": YARN}, "float32", 1e-4),
        ("granite", {"rope_parameters": YARN, "attention_multiplier": 0.4}, "float32", 1e-4),
        ("llama", {}, "float16", 0.01),
        ("qwen3", {}, "bfloat16", 0.05),
        ("gpt2", {}, "q8_0", 0.1),
        ("llama", {}, "q4_0", 1),
    ],
)
def test_llama_cpp_runs_other_shapes_and_types(family, changes, weights, tolerance):
    ids = [i * i % 37 for i in range(20)]
    expected = make_model(family, **changes)(torch.tensor([ids])).logits[0].log_softmax(1)
    add_letters("model")
    run("export", m="model", o="model.gguf", weights=weights)
    assert (logprobs_in_llama_cpp("model.gguf", ids) - expected).abs().max() < tolerance


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_each_type_of_weights(family):
    model = make_model(family)
    run("export", m="model", o="exact.gguf")
    exact = tensors_of("exact.gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.replace("mistral", "llama").upper()], 2)
    originals = {names.get_name(n, (".weight", ".bias")): p for n, p in model.named_parameters()}
    assert exact.keys() == originals.keys()
    for name, (_, values) in exact.items():  # llama.cpp's logits show that the order is right.
        assert torch.equal(values.flatten().sort()[0], originals[name].flatten().sort()[0])

    for weights, wanted in TYPES.items():
        run("export", m="model", o=f"{weights}.gguf", weights=weights)
        kind = gguf.LlamaFileType(keys_of(f"{weights}.gguf")["general.file_type"])
        assert kind.name.endswith("_" + wanted)
        for name, (found, values) in tensors_of(f"{weights}.gguf").items():
            original, expected = exact[name][1], wanted
            if original.dim() == 1 or name == "position_embd.weight":
                expected = "F32"
            elif wanted.startswith("Q") and not name.startswith("blk"):
                expected = "Q8_0"
            elif wanted.startswith("Q") and "ffn_down" in name:
                expected = "BF16"
            assert found == expected, name
            kind = gguf.GGMLQuantizationType[found]
            rounded = torch.tensor(gguf.dequantize(gguf.quantize(original.numpy(), kind), kind))
            if found.startswith("Q"):
                assert torch.dist(values, original) < torch.dist(rounded, original), name
            else:
                assert torch.equal(values, rounded), name


def test_a_tensor_of_many_bands_with_an_adapter():
    peft = pytest.importorskip("peft")
    model = make_model("gpt2", vocab_size=40_000, n_inner=33_024, num_hidden_layers=1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=True)
    config.init_lora_weights = False
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained("adapter")
    expected = adapted.merge_and_unload().transformer.state_dict()
    run("export", m="adapter", base="model", o="merged")
    for name, values in safetensors.load_file("merged/model.safetensors").items():
        assert torch.allclose(values, expected[name.removeprefix("transformer.")], atol=1e-5), name
    run("export", m="adapter", base="model", o="direct.gguf")
    found = tensors_of("direct.gguf")
    assert torch.equal(found["token_embd.weight"][1], expected["wte.weight"])
    up = expected["h.0.mlp.c_fc.weight"].T
    assert torch.allclose(found["blk.0.ffn_up.weight"][1], up, atol=1e-5)


def test_what_llama_cpp_has_no_network_for_is_refused():
    make_model("qwen3", attention_bias=True)
    refused("attention_bias", "export", m="model", o="a.gguf")
    make_model("qwen3", rope_parameters=STRETCHED)
    refused("llama3", "export", m="model", o="a.gguf")


def test_mistakes_leave_nothing_behind():
    model = make_model("llama")
    refused(["q4_0", ".gguf"], "export", m="model", o="folder", weights="q4_0")
    run("export", m="model", o="new/a.GGUF")
    assert keys_of("new/a.GGUF")["tokenizer.ggml.model"] == "no_vocab"
    refused("already exists", "export", m="model", o="new/a.GGUF")
    for command in ("sample", "eval", "tokenize"):
        refused(["a.GGUF is a GGUF file", "--weights"], command, m="new/a.GGUF")

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    refused("b.gguf", "export", m="model", o="new/b.gguf", status=1, preexec_fn=fill_the_disk)
    model.lm_head.weight[3, 3] = 1e6
    model.save_pretrained("model")
    for weights in ("float16", "q8_0"):
        refused(["lm_head", weights], "export", m="model", o="new/b.gguf", weights=weights)
    assert [file.name for file in Path("new").iterdir()] == ["a.GGUF"]


@needs_llama_cpp
@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_a_model_trained_here_goes_on_alike(tiny, tokenizer):
    keys = {"vocab_size": 280} if tokenizer == "bpe" else {}
    run("train", tiny, tokenizer=tokenizer, block_size=48, max_iters=60, **keys)
    run("export", m="out", o="model.gguf")
    prompt = prose(3, seed=1) + " café"
    ours = row("sample", m="out", p=prompt, k=20, temperature=0, device="cpu")
    with serving("model.gguf") as ask:
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ours["prompt_ids"]
        theirs = ask("/completion", prompt=prompt, n_predict=20, temperature=0, return_tokens=True)
    assert (theirs["tokens"], theirs["content"]) == (ours["ids"], ours["text"])


@needs_llama_cpp
def test_a_chat_model_fine_tuned_here_replies_alike():
    try:
        hf.AutoConfig.from_pretrained(SMOL)
    except OSError:
        pytest.skip(f"{SMOL} cannot be downloaded")
    records = shared("chat/gsm8k_train.jsonl").read_text().splitlines()
    Path("sums.jsonl").write_text("\n".join(sorted(records, key=len)[:12]))
    keys = {"prompt_field": "question", "completion_field": "answer", "val_fraction": 0}
    keys |= {"lora_rank": 8, "learning_rate": 2e-3, "decay_lr": False, "max_iters": 8}
    keys |= {"block_size": 128, "batch_size": 1, "eval_interval": 0, "checkpoint_interval": 8}
    run("train", init_from=SMOL, dataset="sums.jsonl", **keys)
    run("export", m="out/run", o="model.gguf", weights="bfloat16")
    question = "Tom has 3 bags of 4 apples. How many has he?"
    ours = row("sample", "--instruct", m="out/run", p=question, k=60, temperature=0, device="cpu")
    assert "####" in ours["text"], "it has learnt the data's way"
    chat = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 60}
    with serving("model.gguf") as ask:
        prompt = ask("/apply-template", **chat)["prompt"]
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ours["prompt_ids"]
        (reply,) = ask("/v1/chat/completions", **chat)["choices"]
    assert (reply["message"]["content"], reply["finish_reason"]) == (ours["text"], "stop")
