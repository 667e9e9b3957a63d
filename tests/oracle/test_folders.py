"""Model folders as other tools leave them, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
from program import MODELS, metrics, refused, row, rows, run

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
tk = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.torch")

IDS = [3, 7, 1, 7, 7, 30, 2, 36, 7, 9, 11, 36, 4, 5, 7, 8, 1]
ONE_STEP = {"dataset": "ids.bin", "val_fraction": 0, "block_size": 16, "batch_size": 1}
ONE_STEP |= {"max_iters": 1, "log_interval": 1, "eval_iters": 1, "out_dir": "out", "device": "cpu"}


def copy(family, **changes):
    Path("ids.bin").write_bytes(torch.tensor(IDS, dtype=torch.int16).numpy().tobytes())
    Path("empty.yaml").write_text("{}")
    shutil.copytree(MODELS / family, "model")
    edit("model/config.json", **changes)


def edit(file, **changes):
    file = Path(file)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def rewrite(change):
    tensors = safetensors.load(Path("model/model.safetensors").read_bytes())
    safetensors.save_file(change(tensors), "model/model.safetensors", {"format": "pt"})


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def loss_of(model):
    ids = torch.tensor([IDS])
    return model(ids, labels=ids).loss


def assert_same_loss(folder, reference):
    expected = loss_of(load(reference)).item()
    assert row("eval", m=folder, data="ids.bin")["loss"] == pytest.approx(expected, abs=1e-4)


def with_head(change):
    def add(tensors):
        (table,) = (t for name, t in tensors.items() if "wte" in name or "embed_tokens" in name)
        return tensors | {"lm_head.weight": change(table.clone())}

    rewrite(add)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_stored_head_wins_over_tying(family):
    copy(family, tie_word_embeddings=True)
    with_head(lambda table: table.flip(0))
    assert_same_loss("model", "model")
    run("train", "empty.yaml", init_from="model", learning_rate=0, **ONE_STEP)
    assert_same_loss("out/last", "model")
    assert loss_of(load("out/last")).item() == loss_of(load("model")).item()
    run("train", "out/config.yaml", out_dir="again")


def test_a_stored_head_that_is_the_embedding_stays_tied():
    copy("llama", tie_word_embeddings=True)
    with_head(lambda table: table)
    assert "note" not in run("train", "empty.yaml", init_from="model", **ONE_STEP).err
    assert json.loads(Path("out/last/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "base_model.model.{}".format,
        "model.{}".format,
        lambda name: name.replace(".1.", ".1._checkpoint_wrapped_module._orig_mod."),
    ],
    ids=["compile", "both", "peft", "lightning", "blocks"],
)
def test_wrappers_are_looked_past(family, rename):
    copy(family)
    whole = row("eval", m="model", data="ids.bin")
    rewrite(lambda tensors: {rename(name): t for name, t in tensors.items()})
    result = run("eval", "--json", m="model", data="ids.bin")
    assert json.loads(result.out) == whole
    assert "note" not in result.err


def test_weights_that_are_ambiguous_or_unused_are_named():
    copy("llama", num_hidden_layers=1)
    assert "layers.1" in run("sample", m="model", k=1).err
    rewrite(
        lambda all: {f"{a}.{name}": t.clone() for a in ("ema", "net") for name, t in all.items()}
    )
    refused(["ema.", "net."], "sample", m="model")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"num_attention_heads": 1}),
        ("llama3", {"original_max_position_embeddings": 4}),
        ("mistral", {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_keys_that_override_others(family, changes):
    copy(family, **changes)
    assert abs(loss_of(load("model")) - loss_of(load(MODELS / family))) > 1e-3
    assert_same_loss("model", "model")


@pytest.mark.parametrize(
    "change", [{"transformers_weights": "ema.safetensors"}, {"per_layer_config": {"0": {}}}]
)
def test_keys_that_cannot_be_followed_are_refused(change):
    copy("llama", **change)
    refused(list(change), "sample", m="model")


@pytest.mark.parametrize(
    ("family", "pad", "tied"),
    [("llama", 7, False), ("llama", 7, True), ("qwen3", -1, False), ("gpt2", 7, True)],
)
def test_the_padding_row_gets_no_gradient_from_its_lookup(family, pad, tied, device):
    copy(family, pad_token_id=pad, tie_word_embeddings=tied)
    with_head(lambda table: table if tied else table.flip(0))
    keys = {"optimizer": "sgd", "learning_rate": 1, "decay_lr": False, "weight_decay": 0}
    keys |= ONE_STEP | {"grad_clip": 0, "device": device, "dtype": "float32"}
    run("train", "empty.yaml", init_from="model", **keys)
    before, after = load("model"), load("out/last")
    loss_of(before).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in before.parameters()])
    assert metrics("out", "grad_norm") == pytest.approx([norm.item()], rel=1e-4)
    table = before.get_input_embeddings().weight
    torch.testing.assert_close(after.get_input_embeddings().weight, table - table.grad)
    assert after.config.pad_token_id == pad


def test_a_dropout_that_is_not_applied_is_noted():
    copy("llama", attention_dropout=0.1)
    keys = ONE_STEP | {"init_from": "model", "overwrite": True}
    assert "attention_dropout" in run("train", "empty.yaml", **keys).err
    assert "note" not in run("train", "empty.yaml", dropout=0, **keys).err


def test_generation_starts_from_its_own_bos():
    copy("llama", bos_token_id=1)
    edit("model/generation_config.json", bos_token_id=5, do_sample=False, max_new_tokens=4)
    ours = row("sample", m="model")
    assert ours["prompt_ids"] + ours["ids"] == load("model").generate()[0].tolist()


def give_tokenizer(letters="abcdefghijklmno", **config):
    """It adds BOS, which is 1."""
    tokens = ["<unk>", "<s>", "</s>", "<|im_end|>", *letters]
    tokenizer = tk.Tokenizer(tk.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.post_processor = tk.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save("model/tokenizer.json")
    edit("model/tokenizer_config.json", **config)
    return len(tokens)


def test_only_ids_with_text_are_drawn(device):
    copy("llama", eos_token_id=30)
    size = give_tokenizer()
    keys = {"k": 1, "num_samples": 999, "temperature": 99, "seed": 0, "dtype": "float32"}
    samples = rows("sample", m="model", p="ab", device=device, **keys)
    drawn = {sample["ids"][0]: sample["logprobs"][0] for sample in samples}
    assert set(drawn) == {*range(size), 30}
    expected = load("model")(torch.tensor([[1, 4, 5]])).logits[0, -1].log_softmax(0)
    assert list(drawn.values()) == pytest.approx(expected[list(drawn)].tolist(), abs=1e-4)


def test_a_full_context_keeps_bos():
    copy("llama")
    give_tokenizer()
    keys = {"m": "model", "temperature": 0, "device": "cpu", "ignore_eos": True}
    first = row("sample", p="ab", k=45, **keys)
    ids = first["prompt_ids"] + first["ids"]
    logprobs = load("model")(torch.tensor([[1, *ids[21:-1]]])).logits[0, 20:].log_softmax(1)
    expected = logprobs.gather(1, torch.tensor(ids[41:])[:, None])[:, 0]
    assert first["logprobs"][38:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_typed_bos_is_the_only_one():
    copy("llama")
    give_tokenizer()
    result = run("sample", "--json", m="model", p="<s>a", k=1)
    assert json.loads(result.out)["prompt_ids"] == [1, 4]
    assert "BOS" in result.err
    result = run("tokenize", m="model", p="<s>a")
    assert result.out == "1 1 4\n"
    assert "BOS" in result.err


@pytest.mark.parametrize("generation", [None, {"eos_token_id": 2}, {"top_k": 5}])
def test_a_model_stops_at_what_it_was_taught(generation):
    copy("llama", eos_token_id=2)
    give_tokenizer(eos_token="<|im_end|>")
    if generation:
        edit("model/generation_config.json", **generation)
    Path("words.jsonl").write_text('{"text": "abc"}\n' * 99)
    keys = ONE_STEP | {"dataset": "words.jsonl", "max_iters": 30, "learning_rate": 3e-2}
    run("train", "empty.yaml", init_from="model", **keys)
    assert row("sample", m="out", p="a", temperature=0)["ids"] == [5, 6, 3]
    theirs = load("out/last").generate(torch.tensor([[1, 4]]), max_new_tokens=9, do_sample=False)
    assert theirs[0, 2:].tolist() == [5, 6, 3]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_apply_and_survive_training(file):
    copy("llama")
    first, second = list(dict.fromkeys(row("sample", m="model", p="3 4", temperature=0)["ids"]))[:2]
    keys = {"do_sample": False, "max_new_tokens": 12}
    edit(f"model/{file}", suppress_tokens=[first], bad_words_ids=[[second]], **keys)
    expected = load("model").generate(torch.tensor([[3, 4]]))[0, 2:].tolist()
    assert len(expected) == 12
    assert not {first, second} & set(expected)
    run("train", "empty.yaml", init_from="model", learning_rate=0, **ONE_STEP)
    for folder in ("model", "out"):
        assert row("sample", m=folder, p="3 4")["ids"] == expected


def test_generation_settings_that_do_not_apply_are_noted():
    copy("llama")
    neutral = hf.GenerationConfig._get_default_generation_params()
    edit("model/generation_config.json", **neutral)
    assert "note" not in run("sample", m="model", k=1).err
    keys = {"typical_p": 0.1, "num_beams": 4, "no_repeat_ngram_size": 2, "forced_eos_token_id": 0}
    keys |= {"bad_words_ids": [[1, 2]], "token_healing": True}
    edit("model/generation_config.json", max_length=30, **keys)
    notes = run("sample", m="model").err
    assert all(key in notes for key in [*keys, "max_length"])


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {}, "rope_parameters": {"rope_type": "linear", "factor": 8.0}},
        {"auto_map": {"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"}},
    ],
)
def test_keys_that_transformers_passes_over(changes):
    copy("llama", **changes)
    assert_same_loss("model", "model")
