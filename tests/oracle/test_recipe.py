"""Muon, the rates of each role, and new Qwen3 models, against PyTorch and transformers."""

import struct
from pathlib import Path

import pytest
from program import metrics, run

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

IDS = [i * i % 37 for i in range(33)]  # One window, so that every batch is known.
SHAPE = {"n_layer": 2, "n_head": 4, "n_embd": 32, "vocab_size": 37, "block_size": 32}
RUN = {"dataset": "ids.bin", "val_fraction": 0, "batch_size": 1, "dtype": "float32"}
RUN |= {"log_interval": 1, "eval_interval": 0, "checkpoint_interval": 100}
FAMILIES = {
    "gpt2": {"bias": True},
    "llama": {"n_kv_head": 2, "tie_embeddings": False},
    "qwen3": {"n_kv_head": 1, "head_dim": 24, "bias": True},
}
STEPS = 4


def new_model(family, **keys):
    Path("ids.bin").write_bytes(struct.pack("<33H", *IDS))
    shape = SHAPE | FAMILIES[family] | {"model": family, "device": "cpu"} | keys
    run("train", out_dir="new", max_iters=0, **RUN, **shape)
    return load("new/last")


def load(folder):
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def block_matrices(model):
    """Each as a view with rows as outputs, and the same view of a gradient."""
    for name, p in model.named_parameters():
        if p.dim() != 2 or not (".h." in name or ".layers." in name):
            continue
        parts = 3 if "c_attn" in name else 1
        for i in range(parts):
            yield p, lambda x, i=i, n=parts, t=".h." in name: (x.T if t else x).chunk(n)[i]


def train_in_pytorch(model, uses_muon, scales):
    blocks = list(block_matrices(model))
    views = [view(p.detach()) for p, view in blocks]
    embeddings = [m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    taken = {id(p) for p in embeddings} | {id(p) for p, _ in blocks if uses_muon}
    rest = [p for p in model.parameters() if id(p) not in taken]
    decay = 0 if uses_muon else 0.2
    groups = [
        {"params": embeddings, "lr": 0.01, "weight_decay": decay},
        {"params": [p for p in rest if p.dim() == 2], "weight_decay": decay},
        {"params": [p for p in rest if p.dim() == 1], "weight_decay": 0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.95), eps=1e-5)]
    if uses_muon:
        optimizers.append(torch.optim.Muon(views, lr=0.015, weight_decay=0.2, momentum=0.9))
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, [*scales, 0].__getitem__) for o in optimizers]
    losses = []
    for _ in scales:
        model.zero_grad()
        ids = torch.tensor(IDS)
        loss = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for matrix, (p, view) in zip(views, blocks, strict=True):
            matrix.grad = view(p.grad)
        for stepper in optimizers + schedules:
            stepper.step()
        losses.append(loss.item())
    return losses


def train_here(optimizer, device, **keys):
    rates = {"learning_rate": 2e-3, "embedding_lr": 0.01, "muon_lr": 0.015, "min_lr": 0}
    rule = {"optimizer": optimizer, "muon_momentum": 0.9, "weight_decay": 0.2, "eps": 1e-5}
    schedule = {"lr_schedule": "wsd", "cooldown_fraction": 0.75, "max_iters": STEPS}
    keys = RUN | rates | rule | schedule | {"grad_clip": 0.5, "device": device} | keys
    run("train", init_from="new", out_dir="out", **keys)
    return load("out/last")


def worst_gap(ours, theirs, start):
    """Between two models' changes to a matrix, as a share of the change."""
    return max(
        ((p - q).norm() / (q - start[name]).norm()).item()
        for (name, p), q in zip(ours.named_parameters(), theirs.parameters(), strict=True)
        if p.dim() == 2
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_updates_follow_pytorch_in_float32(family, optimizer, device, monkeypatch):
    model = new_model(family)
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x.clone())  # Muon's only rounding.
    losses = train_in_pytorch(model, optimizer == "muon", [1, 1, 2 / 3, 1 / 3])
    assert worst_gap(train_here(optimizer, device), model, start) < 2e-3
    assert metrics("out", "loss") == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_muon_follows_pytorchs_as_it_is(device, dtype):
    losses = train_in_pytorch(new_model("qwen3"), True, [1, 1, 2 / 3, 1 / 3])
    train_here("muon", device, dtype=dtype)
    assert metrics("out", "loss") == pytest.approx(losses, rel=0.01)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_modern_start(family):
    model = new_model(family, init_style="modern", n_embd=256, n_head=4)
    for name, p in model.named_parameters():
        if p.dim() == 1:
            continue
        writes = any(word in name for word in ("c_proj", "o_proj", "down_proj", "lm_head"))
        embeds = any(word in name for word in ("wte", "wpe", "embed_tokens"))
        assert p.std().item() == pytest.approx(0 if writes else 1 if embeds else 1 / 16, rel=0.05)
    assert not model(torch.tensor([IDS[:-1]])).logits.any()
