"""--weights runs the very blocks that `export` writes, and loses less than plain rounding."""

import pytest
from program import row, run, shared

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


def test_q4_0_is_nearer_a_real_model_than_plain_rounding(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.encode(shared("text/wikitext2_valid.txt").read_text()[:20000])
    (tmp_path / "text.txt").write_text(tokenizer.decode(ids[:2048]))
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    for key, p in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in key else "Q4_0"]
        if p.dim() == 2:
            p.copy_(torch.tensor(gguf.dequantize(gguf.quantize(p.numpy(), kind), kind)))
    model.save_pretrained("plain")
    tokenizer.save_pretrained("plain")
    keys = {"reference": name, "data": "text.txt", "context": 2048, "device": "cpu"}
    searched = row("eval", m=name, weights="q4_0", **keys)["kl_divergence"]
    assert searched < row("eval", m="plain", **keys)["kl_divergence"]
