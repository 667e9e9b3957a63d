"""Tiny random models of any config, and how ours compare with transformers' on them."""

import json
import shutil
from pathlib import Path

import pytest
from program import attempt, row

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

IDS = torch.tensor([[3, 7, 1, 7, 7, 30, 2, 36, 7, 9, 11, 36, 4, 5, 7, 8, 1]])
ONE_STEP = {"dataset": "ids.bin", "val_fraction": 0, "block_size": 16, "batch_size": 1}
ONE_STEP |= {"max_iters": 1, "log_interval": 1, "eval_iters": 1, "out_dir": "out", "device": "cpu"}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 12}


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


def load(folder):
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    model.config.use_cache = False
    return model


def make_model(config):
    """Saves it in model/, with the config as it is given and random norms, and IDS in ids.bin."""
    Path("ids.bin").write_bytes(IDS.short().numpy().tobytes())
    shutil.rmtree("model", ignore_errors=True)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained("model"))
    with torch.no_grad():
        for p in model.parameters():
            p.copy_(p + torch.randn_like(p) / 4)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
        for name, p in model.named_parameters():
            if config["model_type"].startswith("gemma4") and name.endswith("k_norm.weight"):
                p *= len(p) ** -0.5  # Nothing else scales its scores.
            if name.endswith("A_log"):
                p -= 4  # Its heads then remember for long enough to matter.
    model.generation_config = hf.GenerationConfig()
    model.save_pretrained("model")
    Path("model/config.json").write_text(json.dumps(config))
    Path("model/generation_config.json").unlink()
    return load("model")


def assert_same_logprobs(folder, model, label="", tolerance=1e-4, **keys):
    """Of hot draws, which look at logits from all over the vocabulary."""
    keys |= {"k": 20, "temperature": 50, "top_k": 0, "seed": 1, "dtype": "float32"}
    ours = row("sample", "--ignore-eos", m=folder, p="3 7 1 7 30 2 36 9", **keys)
    ids = torch.tensor(ours["prompt_ids"] + ours["ids"])
    expected = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[-20:, 0]
    assert ours["logprobs"] == pytest.approx(expected.tolist(), abs=tolerance), label


def numbers_and_switches_changed(config):
    """Each such key, with another value."""
    for key, value in config.items():
        if isinstance(value, bool):
            yield key, not value
        elif isinstance(value, int | float):
            yield key, 2 * value or type(value)(1)


def is_followed(config, *words):
    """Checks that it gives transformers' logits, or else is refused with one of `words`."""
    Path("config.json").write_text(json.dumps(config))
    result = attempt("info", "config.json")
    if result.returncode == 0:
        assert_same_logprobs("model", make_model(config), words[0])
    else:
        assert any(word in result.err for word in words), result.err
    return result.returncode == 0
