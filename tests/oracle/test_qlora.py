"""QLoRA trains as peft does on the dequantised blocks, and its adapter stays on those blocks."""

import struct
from pathlib import Path

import pytest
from program import metrics, row, run

gguf = pytest.importorskip("gguf")
torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

IDS = torch.tensor([i * i % 100 for i in range(33)])  # One window, so that every batch is known.
RUN = {"dataset": "ids.bin", "val_fraction": 0, "batch_size": 1, "block_size": 32, "out_dir": "out"}
RUN |= {"log_interval": 1, "eval_interval": 0, "dtype": "float32", "max_iters": 3}
# Plain descent, so that each update is the gradient itself.
RUN |= {"optimizer": "sgd", "beta1": 0, "weight_decay": 0, "grad_clip": 0}
RUN |= {"learning_rate": 0.1, "decay_lr": False}


def dequantised_model(family, blocks):
    """Saves a model in `base`, and returns it with the weights that `export` makes of it."""
    sizes = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None}
    if family == "qwen3":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, initializer_range=0.1, **sizes)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    run("export", m="base", o="base.gguf", weights=blocks)
    model = hf.AutoModelForCausalLM.from_pretrained(Path("base").resolve())
    tensors = {t.name: t for t in gguf.GGUFReader("base.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    for name, p in model.named_parameters():
        tensor = tensors[names.get_name(name, (".weight", ".bias"))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        p.data.copy_(values.t() if ".c_" in name else values)
    return model


def loss_of(model):
    return torch.nn.functional.cross_entropy(model.eval()(IDS[None, :-1]).logits[0], IDS[1:])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "blocks"), [("gpt2", "q4_0"), ("qwen3", "q4_0"), ("qwen3", "q8_0")]
)
def test_the_gradients_are_pefts_on_the_dequantised_blocks(family, blocks, device):
    Path("ids.bin").write_bytes(struct.pack("<33H", *IDS))
    config = peft.LoraConfig(r=8, target_modules="all-linear", trainable_token_indices=[4, 9])
    model = peft.get_peft_model(dequantised_model(family, blocks), config)
    for name, p in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(p, std=0.05)
    model.save_pretrained("adapter")
    run("train", init_from="adapter", weights=blocks, device=device, **RUN)

    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, RUN["learning_rate"])
    losses, norms = [], []
    for _ in range(RUN["max_iters"]):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in trained]).item())
        optimizer.step()
    assert metrics("out", "loss") == pytest.approx(losses, abs=1e-4)
    assert metrics("out", "grad_norm") == pytest.approx(norms, rel=1e-4)
    ours = peft.load_peft_weights("out/last", device="cpu")
    torch.testing.assert_close(ours, peft.get_peft_model_state_dict(model), atol=1e-5, rtol=0)

    run("export", m="out", o="merged")
    merged = hf.AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
    assert loss_of(merged).item() == pytest.approx(loss_of(model).item(), abs=1e-4)
    scored = row("eval", m="out", data="ids.bin", context=32, device=device)["loss"]
    assert scored == pytest.approx(loss_of(model).item(), rel=2e-3)  # A CPU rounds activations.
