"""Checkpoints in both directions, against transformers."""

import json
from pathlib import Path

import pytest
from program import ROOT, metrics, prose, row, run, shared

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def load(name):
    try:
        model, report = hf.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except OSError:
        if name not in (GPT2, SMOL, GRANITE):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    assert not report["missing_keys"]
    assert name in (GPT2, SMOL) or not report["unexpected_keys"]
    return model, hf.AutoTokenizer.from_pretrained(name)


def logprobs(model, ids):
    """Of each token after the first."""
    ids = torch.tensor(ids)
    return model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def mean_loss(model, ids, context):
    windows = [ids[first : first + context + 1] for first in range(0, len(ids) - 1, context)]
    return -torch.cat([logprobs(model, window) for window in windows]).mean().item()


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "gpt2"},
        {"model": "gpt2", "bias": True, "tie_embeddings": False, "tokenizer": "byte"},
        {"model": "llama", "n_kv_head": 2},
        {"model": "llama", "tie_embeddings": False, "save_dtype": "bfloat16"},
    ],
)
def test_transformers_loads_a_trained_checkpoint(tiny, keys, device):
    run("train", tiny, max_iters=50, device=device, **keys)
    text = prose(100, seed=1)
    Path("held_out.txt").write_text(text)
    for folder in ("out/best", "out/last"):
        model, tokenizer = load(folder)
        ids = tokenizer(text)["input_ids"]
        assert tokenizer.decode(ids) == text
        ours = row("eval", m=folder, data="held_out.txt", device=device)
        assert ours["tokens"] == len(ids) - 1
        assert ours["loss"] == pytest.approx(mean_loss(model, ids, 16), abs=1e-4)


@pytest.mark.parametrize("name", [GPT2, SMOL, GRANITE])
def test_real_models(name, device):
    model, tokenizer = load(name)
    prompt = "The lighthouse keeper counted 17 ships, and then"
    ids = tokenizer(prompt)["input_ids"]
    keys = {"m": name, "p": prompt, "dtype": "float32", "device": device}
    ours = row("sample", "--ignore-eos", k=24, temperature=0, **keys)
    assert ours["prompt_ids"] == ids
    logits = model(torch.tensor([ids + ours["ids"][:-1]])).logits[0, len(ids) - 1 :]
    assert ours["ids"] == logits.argmax(-1).tolist()
    assert ours["text"] == tokenizer.decode(ours["ids"])
    # Hot draws look at logits from all over the vocabulary.
    ours = row("sample", "--ignore-eos", k=64, temperature=50, top_k=0, seed=1, **keys)
    expected = logprobs(model, ids + ours["ids"])[len(ids) - 1 :]
    assert ours["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_instruct_follows_the_chat_template():
    _, tokenizer = load(SMOL)
    message = [{"role": "user", "content": "Name a colour."}]
    text = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    ours = row("sample", "--instruct", m=SMOL, p="Name a colour.", k=1)
    assert ours["prompt_ids"] == tokenizer(text)["input_ids"]


def test_a_fine_tuned_gpt2_improves_and_loads():
    load(GPT2)
    keys = {"max_iters": 4, "eval_interval": 4, "eval_iters": 2, "checkpoint_interval": 0}
    data = {"dataset": shared("text/tinyshakespeare.txt"), "block_size": 64}
    run("train", ROOT / "configs/finetune_shakespeare.yaml", out_dir="out", **keys, **data)
    before, after = metrics("out", "val_loss")
    assert after < before - 0.2
    model, tokenizer = load("out/best")
    Path("line.txt").write_text(text := "ROMEO:\nI would I were thy bird.\n")
    expected = mean_loss(model, tokenizer(text)["input_ids"], 64)
    assert row("eval", m="out", data="line.txt")["loss"] == pytest.approx(expected, abs=1e-4)


def ending_logprobs(model, tokenizer, context, ending):
    ids = tokenizer(context + ending)["input_ids"]
    return logprobs(model, ids)[len(tokenizer(context)["input_ids"]) - 1 :]


def first_lines(file, count):
    return [json.loads(line) for line in file.read_text().splitlines()[:count]]


def test_hellaswag(request):
    file, count = shared("eval/hellaswag_val.jsonl"), request.config.getoption("tasks")
    model, tokenizer = load(GPT2)
    right = right_by_length = 0
    for task in first_lines(file, count):
        sums = torch.stack(
            [
                ending_logprobs(model, tokenizer, task["query"], " " + c).sum()
                for c in task["choices"]
            ]
        )
        lengths = torch.tensor([len(choice) for choice in task["choices"]])
        right += sums.argmax().item() == task["gold"]
        right_by_length += (sums / lengths).argmax().item() == task["gold"]
    ours = row("eval", m=GPT2, task="hellaswag", data=file, limit=count)
    assert ours["accuracy"] == pytest.approx(right / count)
    assert ours["accuracy_norm"] == pytest.approx(right_by_length / count)


def test_lambada():
    file = shared("eval/lambada_test.jsonl")
    model, tokenizer = load(GPT2)
    cuts = [task["text"].rsplit(" ", 1) for task in first_lines(file, 10)]
    total = sum(ending_logprobs(model, tokenizer, start, " " + word).sum() for start, word in cuts)
    ours = row("eval", m=GPT2, task="lambada", data=file, limit=10)
    assert ours["perplexity"] == pytest.approx((-total / 10).exp().item(), rel=1e-4)


def test_info_counts_parameters_without_weights():
    for folder in shared("configs").iterdir():
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
        counted = getattr(model.base_model, "language_model", model)  # Without any vision tower.
        assert row("info", folder)["parameters"] == counted.num_parameters(), folder
