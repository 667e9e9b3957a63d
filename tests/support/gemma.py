"""What the tests of Gemma 3 and Gemma 4 share. The model under test is in model/."""

import json
from pathlib import Path

import pytest
from chats import turns, write_records
from families import IDS, ONE_STEP, config_in, load
from llama_cpp import serving
from program import metrics, prose, refused, row, run, shared, stand_in_cards
from vocabularies import END

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
tk = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.torch")

VOCAB_SIZE = 336  # Room for the tokenizer.
PROCESSOR = '{"image_seq_length": 4}'
CHAT = [{"role": "system", "content": "a dog"}, *turns("the cat", "sat on", "and", "ran")]


def add_tokenizer(markers, template):
    """In Gemma's form. Its merges may span words, as some of Gemma's do."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", *markers, END]
    learner = tk.Tokenizer(tk.models.BPE())
    learner.normalizer = tk.normalizers.Replace(" ", "▁")
    first = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tk.trainers.BpeTrainer(vocab_size=330, special_tokens=first, show_progress=False)
    learner.train_from_iterator([prose(300)], trainer)
    bpe = json.loads(learner.to_str())["model"]
    tokenizer = hf.GemmaTokenizer(
        bpe["vocab"],
        [tuple(merge) for merge in bpe["merges"]],
        extra_special_tokens=specials[4:],
        add_bos_token=True,
        chat_template=shared(f"chat_templates/{template}.jinja").read_text(),
    )
    tokenizer.save_pretrained("model")
    return hf.AutoTokenizer.from_pretrained("model")


def tensors_in(folder):
    return safetensors.load(Path(folder, "model.safetensors").read_bytes())


def assert_carried(folder):
    """Returns it as transformers loads it."""
    before, after = tensors_in("model"), tensors_in(folder)
    assert before.keys() == after.keys()
    others = [name for name in before if "language_model" not in name]
    assert len(others) > 10
    for name in others:
        assert after[name].dtype == before[name].dtype
        assert after[name].equal(before[name])
    assert Path(folder, "preprocessor_config.json").read_text() == PROCESSOR
    assert config_in(folder)["vision_config"] == config_in("model")["vision_config"]
    model = load(folder)
    assert [type(model).__name__] == config_in("model")["architectures"]
    return model


def assert_only_replies_count(model, tokenizer, opening, end):
    """A reply follows `opening`, and counts through the token `end`. An image is refused."""
    write_records("chats.jsonl", [{"messages": CHAT}])
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    logits = model(torch.tensor([ids[:-1]])).logits[0]
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
    head = tokenizer(opening, add_special_tokens=False)["input_ids"]
    starts = [at for at in range(len(ids)) if ids[:at][-len(head) :] == head]
    assert len(starts) == 2
    counted = []
    for start in starts:
        counted += losses[start - 1 : ids.index(tokenizer.vocab[end], start)].tolist()
    scores = row("eval", m="model", data="chats.jsonl")
    assert scores["tokens"] == len(counted)
    assert scores["loss"] == pytest.approx(sum(counted) / len(counted), abs=1e-4)

    parts = [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "the cat"}]
    write_records("chats.jsonl", [{"messages": turns(parts, "sat")}])
    refused("image", "eval", m="model", data="chats.jsonl")


def assert_same_greedy_text_in_llama_cpp(tokenizer):
    run("export", m="model", o="model.gguf", weights="float32")
    prompt = "the cat sat on a dog, é"
    # Stop tokens, bytes that would not be UTF-8, and rows that have no token.
    banned = [*range(tokenizer.vocab["<0xFF>"] + 1), *range(len(tokenizer), VOCAB_SIZE)]
    Path("model/generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    keys = {"temperature": 0, "n_probs": 1, "logit_bias": [[token, False] for token in banned]}
    ours = row("sample", m="model", p=prompt, k=12, temperature=0, dtype="float32")
    with serving("model.gguf") as ask:
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ours["prompt_ids"]
        theirs = ask("/completion", prompt=prompt, n_predict=12, **keys)
    drawn = theirs["completion_probabilities"]
    assert [token["id"] for token in drawn] == ours["ids"]
    assert [token["logprob"] for token in drawn] == pytest.approx(ours["logprobs"], abs=0.01)


NARROW_TRAINING = [{"weights": "q8_0", "lora_rank": 4}, {"dtype": "float8"}]


def assert_trains(model, keys):
    if "dtype" in keys:  # The CPU's reference of the kernels, behind an imitation of a card.
        keys = keys | {"device": "cuda", "env": stand_in_cards("f")}
    run("train", init_from="model", learning_rate=3e-3, **ONE_STEP | {"max_iters": 4} | keys)
    losses = metrics("out", "loss")
    assert losses[0] == pytest.approx(model(IDS, labels=IDS).loss.item(), rel=0.05)
    assert losses[-1] < losses[0] - 0.2
