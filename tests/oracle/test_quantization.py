"""--weights runs the very blocks that `export` writes."""

import pytest
from program import row, run

gguf = pytest.importorskip("gguf")
torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_transformers_agrees_given_the_exported_blocks(family, device):
    sizes = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None}
    if family == "qwen3":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, initializer_range=0.1, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.save_pretrained("model")
    prompt = [i * i % 100 for i in range(40)]
    keys = {"m": "model", "weights": "q4_0"}
    ours = row("sample", p=" ".join(map(str, prompt)), k=20, dtype="float32", device=device, **keys)

    def distance():
        logits = model(torch.tensor([prompt + ours["ids"]])).logits[0, 39:-1]
        theirs = logits.log_softmax(1)[range(20), ours["ids"]]
        return torch.dist(theirs, torch.tensor(ours["logprobs"]))

    from_original = distance()
    run("export", o="model.gguf", **keys)
    blocks = {t.name: t for t in gguf.GGUFReader("model.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    for name, p in model.named_parameters():
        tensor = blocks[names.get_name(name, (".weight", ".bias"))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        p.copy_(values.t() if ".c_" in name else values)
    assert distance() < from_original / 4  # What is left is the rounding of activations.
