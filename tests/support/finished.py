"""What a finished family does, as checks on the model in model/."""

import json
from pathlib import Path

import pytest
from chats import turns, write_records
from families import IDS, ONE_STEP, assert_same_logprobs, load
from llama_cpp import serving
from program import metrics, mpirun, prose, row, run

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
tk = pytest.importorskip("tokenizers")

VOCAB_SIZE = 304  # Room for the tokenizer.
PLAIN_SGD = {"optimizer": "sgd", "learning_rate": 1, "decay_lr": False, "grad_clip": 0}
PLAIN_SGD |= {"weight_decay": 0, "dtype": "float32"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATS = [turns("the cat", "sat on a dog"), turns("a", "ran"), turns("and the", "cat sat")]


def add_tokenizer(template=CHATML, markers=("<|im_start|>", "<|im_end|>")):
    """Byte-level, as Qwen's is. The last marker ends a turn."""
    blank = hf.Qwen2Tokenizer()
    learnt = blank.train_new_from_iterator([prose(300)], 290, show_progress=False)
    learnt.add_special_tokens({"eos_token": markers[-1], "extra_special_tokens": list(markers)})
    learnt.chat_template = template
    learnt.save_pretrained("model")
    return learnt


def assert_steps_down_the_gradient(model, after, scale=1.0):
    """`model` has its gradients, and `after` is the same after a plain step."""
    stepped = dict(after.named_parameters())
    for name, p in model.named_parameters():
        if p.grad is None:
            continue
        tolerance = scale * (2e-5 + 2e-4 * p.grad.abs().max().item())
        torch.testing.assert_close(
            p - stepped[name], p.grad, atol=tolerance, rtol=0, msg=lambda text, n=name: n + text
        )


def assert_same_gradients(model, **keys):
    loss = model(IDS, labels=IDS).loss
    loss.backward()
    run("train", init_from="model", **ONE_STEP | PLAIN_SGD | keys)
    assert metrics("out", "loss") == pytest.approx([loss.item()], abs=1e-4)
    assert_steps_down_the_gradient(model, load("out/last"))


def assert_adapter_is_pefts(targets=None, device="cpu"):
    """It loads there, trains on with peft's gradients, and merges. Returns its config."""
    keys = ONE_STEP | {"dtype": "float32", "device": device}
    first = {"max_iters": 3, "learning_rate": 0.03, "out_dir": "first", "lora_rank": 4}
    run("train", init_from="model", **keys | first | ({"lora_targets": targets} if targets else {}))
    assert_adapter_trains_on_and_merges("first/last", device)
    return json.loads(Path("first/last/adapter_config.json").read_text())


def assert_adapter_trains_on_and_merges(folder, device):
    keys = ONE_STEP | {"device": device}
    adapted = peft.PeftModel.from_pretrained(load("model"), folder, is_trainable=True).eval()
    assert not adapted(IDS).logits.allclose(load("model")(IDS).logits, atol=1e-2)
    assert_same_logprobs(folder, adapted, device=device)
    adapted(IDS, labels=IDS).loss.backward()
    run("train", init_from=folder, **keys | PLAIN_SGD)
    after = peft.PeftModel.from_pretrained(load("model"), "out/last")
    assert_steps_down_the_gradient(adapted, after)
    run("export", m=folder, o="merged")
    torch.testing.assert_close(load("merged")(IDS).logits, adapted(IDS).logits, atol=1e-3, rtol=0)


def assert_packed_as_alone(model, device="cpu"):
    """Three conversations in one row have the loss and the gradients of each by itself."""
    tokenizer = add_tokenizer()
    total, count = 0, 0
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat)["input_ids"][:-1]
        start = len(
            tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        )
        logits = model(torch.tensor([ids])).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(
            logits, torch.tensor(ids[start:]), reduction="sum"
        )
        count += len(ids) - start
    (total / count).backward()
    write_records("chats.jsonl", [{"messages": chat} for chat in CHATS])
    keys = {"dataset": "chats.jsonl", "block_size": 128, "examples_per_update": 3, "device": device}
    assert "in 1 row" in run("train", init_from="model", **ONE_STEP | PLAIN_SGD | keys).err
    assert metrics("out", "loss") == pytest.approx([total.item() / count], abs=1e-4)
    assert_steps_down_the_gradient(model, load("out/last"))


def assert_ranks_train_the_same(tensor, pipeline, **keys):
    keys = ONE_STEP | {"init_from": "model", "max_iters": 3, "learning_rate": 1e-3} | keys
    run("train", **keys | {"out_dir": "one"})
    layout = {"tensor_parallel": tensor, "pipeline_parallel": pipeline}
    run("train", prefix=mpirun(keys["batch_size"] * tensor * pipeline), **keys, **layout)
    for key in ("loss", "grad_norm"):
        assert metrics("out", key) == pytest.approx(metrics("one", key), rel=2e-4), key
    keys = {"p": "3 7 1 7 30", "k": 8, "temperature": 0}
    alone = row("sample", "--ignore-eos", m="one/last", **keys)
    shared = row(
        "sample", "--ignore-eos", m="out/last", prefix=mpirun(tensor * pipeline), **keys, **layout
    )
    assert shared["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-3)


def assert_same_greedy_text_in_llama_cpp(tokenizer):
    run("export", m="model", o="model.gguf", weights="float32")
    prompt = "the cat sat on a dog"
    whole = [i for i in range(len(tokenizer)) if tokenizer.decode([i]).strip().isascii()]
    banned = sorted(set(range(VOCAB_SIZE)) - set(whole) | set(tokenizer.all_special_ids))
    Path("model/generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    keys = {"temperature": 0, "n_probs": 1, "logit_bias": [[token, False] for token in banned]}
    ours = row("sample", m="model", p=prompt, k=12, temperature=0, dtype="float32")
    with serving("model.gguf") as ask:
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ours["prompt_ids"]
        theirs = ask("/completion", prompt=prompt, n_predict=12, **keys)
    drawn = theirs["completion_probabilities"]
    assert [token["id"] for token in drawn] == ours["ids"]
    assert [token["logprob"] for token in drawn] == pytest.approx(ours["logprobs"], abs=0.01)
