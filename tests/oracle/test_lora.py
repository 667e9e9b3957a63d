"""LoRA against peft: adapters go both ways, train alike, and merge alike."""

import json
import shutil
import struct
from copy import deepcopy
from pathlib import Path

import pytest
from program import HAS_MPI, MODELS, metrics, mpirun, refused, row, run

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

IDS = [i * i % 37 for i in range(33)]  # One window, so that every batch is known.
RUN = {"dataset": "ids.bin", "val_fraction": 0, "batch_size": 1, "block_size": 32}
RUN |= {"log_interval": 1, "eval_interval": 0, "checkpoint_interval": 100, "out_dir": "out"}
RUN |= {"learning_rate": 3e-3, "decay_lr": False, "eps": 1e-5, "max_iters": 5}
CASES = [
    ("gpt2", "all-linear"),
    ("gpt2", ["c_attn", "mlp.c_proj"]),
    ("llama", ["q_proj", "v_proj"]),
    ("llama_biased", "all-linear"),
    ("mistral", ["k_proj", "up_proj", "layers.1.mlp.down_proj"]),
    ("qwen2", ["gate_proj", "o_proj", "c_attn"]),
    ("qwen3", "all-linear"),
    ("granite4", "all-linear"),
    ("gemma3", "all-linear"),
    ("gemma4_small", "all-linear"),
    ("gemma4_large", ["k_proj", "v_proj"]),
]


@pytest.fixture(autouse=True)
def ids(in_a_new_folder):
    Path("ids.bin").write_bytes(struct.pack("<33H", *IDS))


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def adapter_by_peft(family, targets="all-linear", folder="adapter", vocab_size=None, **settings):
    """Saves one that already changes its model."""
    torch.manual_seed(0)
    base = load(MODELS / family)
    base.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": targets} | deepcopy(settings)
    )
    model = peft.get_peft_model(base, config)
    for name, p in model.named_parameters():
        if "lora_B" in name or "trainable_tokens_delta" in name:
            torch.nn.init.normal_(p, std=0.1)
        elif "modules_to_save" in name:
            p.data += 0.1 * torch.randn_like(p)
    model.save_pretrained(folder)
    return model.eval()


def loss_of(model, ids=IDS):
    ids = torch.tensor(ids)
    return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:])


def our_loss(model, **keys):
    return row("eval", m=model, data="ids.bin", context=32, **keys)["loss"]


def train_in_peft(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p], "weight_decay": 0.1 if p.dim() == 2 else 0} for p in trained]
    optimizer = torch.optim.AdamW(groups, 3e-3, betas=(0.9, 0.95), eps=1e-5)
    losses = []
    for _ in range(RUN["max_iters"]):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        losses.append(loss.item())
    return losses


TOKEN_CASES = [
    ("gpt2", ["c_attn"], [9, 1]),
    ("llama", ["q_proj"], [4]),
    ("llama", ["q_proj"], {"embed_tokens": [16, 4], "lm_head": [9, 16, 1]}),
]
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"layers\.1\..*\.(gate|v)_proj": 7},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20, "up_proj": 1.5},
}
TABLES = ["embed_tokens", "lm_head"]
SETTING_CASES = [
    ("llama", "all-linear", PATTERNS | {"use_rslora": True}),
    ("llama", r"(?i:.*\.(Q|V|UP)_proj)", {"exclude_modules": r".*\.0\.mlp\..*"}),
    ("qwen2", "all-linear", {"exclude_modules": ["k_proj", "layers.1.mlp.gate_proj"]}),
    ("gpt2", ["c_fc", "transformer.h.0.attn.c_proj"], {"layers_to_transform": 1}),
    ("llama", ["v_proj"], {"layers_to_transform": [0], "layers_pattern": "layers"}),
    ("llama", ["q_proj"], {"modules_to_save": [*TABLES, "norm", "input_layernorm", "score"]}),
    # These bases are tied. Unless peft is told to keep them so, each saved table is on its own.
    ("gpt2", ["c_attn"], {"modules_to_save": ["wte", "ln_2"]}),
    ("qwen3", ["q_proj"], {"modules_to_save": ["lm_head"]}),
    ("qwen3", ["q_proj"], {"modules_to_save": TABLES}),
    ("qwen3", ["q_proj"], {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    ("qwen3", ["q_proj"], {"modules_to_save": ["q_norm", "k_norm"]}),
    # Some of its layers take another's keys, and that one's norm with them.
    ("gemma4_small", ["q_proj"], {"modules_to_save": ["k_norm", "per_layer_projection_norm"]}),
]


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [(*case, {}) for case in CASES]
    + [(*case, {"trainable_token_indices": tokens}) for *case, tokens in TOKEN_CASES]
    + SETTING_CASES,
)
def test_an_adapter_goes_both_ways(family, targets, settings, device):
    model = adapter_by_peft(family, targets, **settings)
    assert our_loss("adapter", device=device) == pytest.approx(loss_of(model).item(), abs=1e-5)
    losses = train_in_peft(model)
    assert losses[-1] < losses[0] - 0.05
    for dtype, tolerance in [("bfloat16", {"rel": 0.01}), ("float32", {"abs": 1e-4})]:
        run("train", init_from="adapter", device=device, dtype=dtype, overwrite=True, **RUN)
        assert metrics("out", "loss") == pytest.approx(losses, **tolerance)

    assert not Path("out/last/model.safetensors").exists()
    last = loss_of(model).item()
    returned = peft.AutoPeftModelForCausalLM.from_pretrained(
        Path("out/last").resolve(), dtype=torch.float32
    )
    assert loss_of(returned).item() == pytest.approx(last, abs=1e-4)
    run("export", m="out", o="merged")
    assert loss_of(load("merged")).item() == pytest.approx(last, abs=1e-4)
    drawn = row("sample", m="out", pre_tokenized=True, p="3 5", k=6, temperature=0, device="cpu")
    expected = model.generate(torch.tensor([[3, 5]]), max_new_tokens=6, do_sample=False)
    assert drawn["ids"] == expected[0, 2:].tolist()


@pytest.mark.parametrize(
    ("family", "ending", "modules"),
    [
        ("llama", "norm", ["norm", "input_layernorm", "post_attention_layernorm"]),
        ("llama", "head", ["lm_head"]),
        ("qwen3", "attn.k_norm", ["self_attn.k_norm"]),
    ],
)
def test_older_pefts_saved_modules_by_any_ending(family, ending, modules):
    model = adapter_by_peft(family, ["q_proj"], modules_to_save=modules)
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": [ending]}))
    assert our_loss("adapter") == pytest.approx(loss_of(model).item(), abs=1e-5)
    run("train", init_from="adapter", **RUN | {"max_iters": 2})
    run("train", resume=True, **RUN)
    train_in_peft(model)
    returned = peft.AutoPeftModelForCausalLM.from_pretrained(
        Path("out/last").resolve(), dtype=torch.float32
    )
    assert loss_of(returned).item() == pytest.approx(loss_of(model).item(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("vocab_size", [36, 48])
def test_saved_tables_may_have_been_resized(vocab_size):
    Path("ids.bin").write_bytes(struct.pack("<33H", *(ids := [min(i, 35) for i in IDS])))
    model = adapter_by_peft("llama", ["q_proj"], vocab_size=vocab_size, modules_to_save=TABLES)
    loss = loss_of(model, ids).item()
    assert our_loss("adapter") == pytest.approx(loss, abs=1e-5)
    run("train", init_from="adapter", **RUN | {"max_iters": 2})
    assert metrics("out", "loss")[0] == pytest.approx(loss, abs=1e-5)
    run("export", m="out", o="merged")
    assert load("merged").config.vocab_size == vocab_size
    assert loss_of(load("merged"), ids).item() == pytest.approx(our_loss("out"), abs=1e-5)


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI here")
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("stays_tied", [False, True])
def test_ranks_share_saved_modules_and_patterns(stays_tied):
    saved = {"modules_to_save": [*TABLES, "norm", "q_norm"], "ensure_weight_tying": stays_tied}
    losses = train_in_peft(adapter_by_peft("qwen3", **PATTERNS, **saved))
    layout = {"tensor_parallel": 2, "pipeline_parallel": 2, "recompute": True, "device": "cpu"}
    run("train", init_from="adapter", prefix=mpirun(4), **RUN | layout | {"max_iters": 3})
    run("train", resume=True, device="cpu", **RUN)
    assert metrics("out", "loss") == pytest.approx(losses, abs=1e-4)


def test_a_new_adapter_starts_as_pefts_does():
    run("train", init_from=MODELS / "llama", lora_rank=64, **RUN | {"max_iters": 0})
    ours = safetensors.load_file("out/last/adapter_model.safetensors")
    config = peft.LoraConfig(r=64, target_modules="all-linear")
    theirs = peft.get_peft_model_state_dict(peft.get_peft_model(load(MODELS / "llama"), config))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].shape == tensor.shape
        assert ours[name].std().item() == pytest.approx(tensor.std().item(), rel=0.1)
    assert json.loads(Path("out/last/adapter_config.json").read_text())["lora_alpha"] == 128


def test_a_folder_with_weights_and_an_adapter_means_both():
    adapter_by_peft("llama")
    shutil.copytree(MODELS / "llama", "adapter", dirs_exist_ok=True)
    assert our_loss("adapter") == pytest.approx(loss_of(load("adapter")).item(), abs=1e-5)
    assert abs(our_loss("adapter") - our_loss(MODELS / "llama")) > 0.01


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("bias", "all"),
        ("modules_to_save", ["mlp"]),
        ("rank_pattern", {"q_proj": 0}),
        ("layers_to_transform", "all"),
        ("init_lora_weights", "pissa"),
        ("peft_type", "IA3"),
        ("target_modules", "(.*proj"),
        ("target_modules", "nothing.*"),
        ("a_setting_of_tomorrow", 1),
    ],
)
def test_other_settings_are_refused_by_name(key, value):
    adapter_by_peft("llama")
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    refused(key, "sample", m="adapter")


def test_other_tensors_are_refused():
    adapter_by_peft("llama").save_pretrained("adapter", save_embedding_layers=True)
    refused("also holds", "sample", m="adapter")
    adapter_by_peft("llama", ["q_proj", "embed_tokens"])
    refused("embed_tokens", "sample", m="adapter")
    adapter_by_peft("gpt2", ["c_attn", "lm_head"])
    refused("lm_head", "sample", m="adapter")


def test_a_pickled_adapter_says_how_to_convert_it():
    adapter_by_peft("llama").save_pretrained("pickled", safe_serialization=False)
    refused(["adapter_model.bin", "save_pretrained"], "sample", m="pickled")


@pytest.mark.filterwarnings("ignore:You have requested")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_ensure_weight_tying_leaves_the_blocks_adapters_as_they_are(family):
    model = adapter_by_peft(family, ensure_weight_tying=True)
    assert json.loads(Path("adapter/adapter_config.json").read_text())["ensure_weight_tying"]
    assert our_loss("adapter") == pytest.approx(loss_of(model).item(), abs=1e-4)


def test_an_adapter_has_its_bases_tokenizer(chat_model):
    shutil.copytree(chat_model, "base")
    peft.get_peft_model(load("base"), peft.LoraConfig()).save_pretrained("adapter")
    expected = row("tokenize", m="base", p="the cat")
    assert row("tokenize", m="adapter", p="the cat") == expected
    Path("base").rename("moved")
    refused("--base", "tokenize", m="adapter", p="the cat")
    assert row("tokenize", m="adapter", base="moved", p="the cat") == expected
