"""One process with PyTorch, which has its own OpenMP, and with Python's OpenSSL."""

import importlib.util

import pytest
from package import python
from program import run, weights

if importlib.util.find_spec("torch") is None:
    pytest.skip("there is no PyTorch", allow_module_level=True)


@pytest.mark.parametrize("imports", ["backspool, torch, ssl", "ssl, torch, backspool"])
def test_either_may_be_imported_first(tiny, imports):
    python(
        f"import {imports}\n"
        "from transformers import AutoModelForCausalLM\n"
        "torch.set_num_threads(3)\n"
        "ones = torch.ones(256, 256)\n"
        "def multiply(_): assert (ones @ ones).sum() == 256**3\n"
        "run = backspool.train('tiny.yaml', threads=2, on_step=multiply)\n"
        "assert torch.get_num_threads() == 3\n"
        "ids = torch.arange(10)\n"
        "ours = torch.from_numpy(backspool.load('out/last', device='cpu').logits(ids))\n"
        "theirs = AutoModelForCausalLM.from_pretrained('out/last')(ids[None]).logits[0]\n"
        "torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)\n"
        "ssl.create_default_context()\n"
    )
    run("train", tiny, out_dir="command")
    assert weights("out") == weights("command")


def test_it_imports_no_pytorch():
    assert python("import backspool, sys; print('torch' in sys.modules)") == "False\n"
