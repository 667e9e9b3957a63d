"""`serve --adapter`: in any mix, each request gets what peft gives with its adapter alone."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from program import HAS_MPI, MODELS, mpirun, refused
from serving import Server

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = [i * i % 31 for i in range(12)]


def adapted(family, folder, vocab_size=None, **settings):
    base = hf.AutoModelForCausalLM.from_pretrained(MODELS / family, dtype=torch.float32)
    base.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(**settings))
    for name, p in model.named_parameters():
        if p.requires_grad and "lora_A" not in name:
            p.data += 0.2 * torch.randn_like(p)
    model.save_pretrained(folder)
    return model.eval()


def models_of(family):
    torch.manual_seed(0)
    query, table, norm = ("c_attn", "wte", "ln_1")
    if family != "gpt2":
        query, table, norm = ("q_proj", "embed_tokens", "input_layernorm")
    settings = {
        "all": {"r": 8, "target_modules": "all-linear", "rank_pattern": {"v_proj": 3}},
        "one": {"r": 2, "target_modules": [query], "use_rslora": True, "layers_to_transform": 1},
        "tokens": {"r": 4, "target_modules": [query], "trainable_token_indices": [4, 9]},
        "saved": {
            "target_modules": [query],
            "modules_to_save": [table, norm, "model.norm", "ln_f"],
        },
        "grown": {
            "target_modules": [query],
            "modules_to_save": [table, "lm_head"],
            "vocab_size": 70,
        },
        "cut": {"target_modules": [query], "modules_to_save": [table, "lm_head"], "vocab_size": 33},
    }
    if family == "gemma4_small":  # These would have a table or a norm of the layers' embeddings.
        del settings["grown"]
        settings["saved"]["modules_to_save"] = [table, norm]
    models = {name: adapted(family, name, **keys) for name, keys in settings.items()}
    base = hf.AutoModelForCausalLM.from_pretrained(MODELS / family, dtype=torch.float32)
    return {"tiny": base.eval()} | models


def check_mix(family, **keys):
    models = models_of(family)
    adapters = [f"--adapter={name}={name}" for name in list(models)[1:]]
    with Server(MODELS / family, arguments=adapters, **keys) as server:

        def ask(name):
            # With `echo` and `logprobs`, the prompt would be scored and never taken from the cache.
            body = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0, "logprobs": 0}
            return server.complete(model=name, **body)

        names = list(models) * 3
        with ThreadPoolExecutor(len(names)) as pool:
            answers = list(pool.map(ask, names))
        if "prefix" in keys:  # mpirun would kill its ranks, and not let them drain.
            pid = server.process.pid
            rank = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]
            os.kill(int(rank), signal.SIGTERM)
            assert server.process.wait() == 0, server.log()
    for name, answer in zip(names, answers, strict=True):
        assert answer["model"] == name
        (choice,) = answer["choices"]
        ids = [int(word) for word in choice["text"].split()]
        logits = models[name](torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1]
        likeliest = logits.log_softmax(1).max(1)
        assert ids == likeliest.indices.tolist(), name
        ours = choice["logprobs"]["token_logprobs"]
        assert ours == pytest.approx(likeliest.values.tolist(), abs=1e-4), name


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma4_small"])
def test_each_of_a_mix_gives_what_it_gives_alone(family, device):
    check_mix(family, device=device)


@pytest.mark.parametrize(
    ("family", "norm"), [("qwen3", "k_norm"), ("gemma4_small", "per_layer_projection_norm")]
)
def test_a_mix_refuses_a_norm_that_no_token_can_choose(family, norm):
    adapted(family, "one", target_modules=["q_proj"], modules_to_save=[norm])
    refused([norm, "by itself"], "serve", "--adapter=one=one", m=MODELS / family, port=0)


@pytest.mark.skipif(not HAS_MPI, reason="there is no MPI here")
def test_ranks_share_a_mix():
    check_mix("llama", prefix=mpirun(4), tensor_parallel=2, device="cpu")
