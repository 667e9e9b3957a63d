"""Checkpoints that are published already quantised."""

import json
from pathlib import Path

import pytest
from families import ONE_STEP, assert_same_logprobs, config_in, load, make_model
from program import MODELS, refused, run, shared

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

ROWS, COLUMNS = 6, 10  # They divide few of the matrices' sides.


def make_fp8_model(scale_type=torch.float32):
    """Returns the model that its blocks stand for."""
    model = make_model(config_in(MODELS / "qwen3"))
    tensors = safetensors.load(Path("model/model.safetensors").read_bytes())
    for name, p in model.named_parameters():
        if "_proj" not in name:
            continue
        grid = (-(-p.shape[0] // ROWS), -(-p.shape[1] // COLUMNS))
        scales = (torch.exp2(8 * torch.rand(grid)) * p.abs().max().item() / 448).to(scale_type)
        each = torch.kron(scales.float(), torch.ones(ROWS, COLUMNS))[: p.shape[0], : p.shape[1]]
        tensors[name] = (p.data / each).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales
        p.data = tensors[name].float() * each
    safetensors.save_file(tensors, "model/model.safetensors", {"format": "pt"})
    set_block([ROWS, COLUMNS])
    return model


def set_block(size):
    form = config_in(shared("configs/Qwen3-8B-FP8"))["quantization_config"]
    config = config_in("model") | {"quantization_config": form | {"weight_block_size": size}}
    Path("model/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16])
def test_fp8_blocks_are_read_trained_and_exported(scale_type):
    model = make_fp8_model(scale_type)
    assert_same_logprobs("model", model, weights="float32")
    assert "note" not in run("train", init_from="model", learning_rate=0, **ONE_STEP).err
    run("export", m="model", o="exported", weights="float32")
    for folder in ("out/last", "exported"):
        assert "quantization_config" not in config_in(folder)
        torch.testing.assert_close(load(folder).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("size", [[ROWS, 4], [ROWS], [0, 0]])
def test_scales_that_do_not_fit_are_refused(size):
    make_fp8_model()
    set_block(size)
    refused("weight_block_size", "sample", m="model")


@pytest.mark.parametrize(
    ("folder", "form"),
    [
        ("Qwen3-8B-AWQ", {"quant_method": "awq"}),
        ("Qwen3-8B-unsloth-bnb-4bit", {"quant_method": "bitsandbytes"}),
        ("models--Someone--Qwen3-8B-FP8-dynamic/snapshots/0", {"quant_method": "fp8"}),
    ],
)
def test_other_forms_are_refused_with_the_originals_name(folder, form):
    Path(folder).mkdir(parents=True)
    config = config_in(MODELS / "qwen3") | {"quantization_config": form}
    Path(folder, "config.json").write_text(json.dumps(config))
    refused([form["quant_method"], "named 'Qwen3-8B'"], "info", folder)
