"""`eval` against transformers: BOS, and tasks."""

import json
import math
import random
import statistics
from pathlib import Path

import pytest
from program import prose, refused, row

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
CONTEXT = 32


def make_model(folder, adds_bos):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([prose(300)], trainer)
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=280,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.3,
    )
    model = hf.LlamaForCausalLM(config).requires_grad_(False)
    model.save_pretrained(folder)
    return model, lambda text: tokenizer(text, add_special_tokens=False)["input_ids"]


def losses(model, ids):
    """Of each token after the first."""
    ids = torch.tensor(ids)
    logits = model(ids[None, :-1]).logits[0]
    return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").tolist()


@pytest.mark.parametrize("adds_bos", [True, False])
def test_each_window_begins_with_bos(adds_bos):
    model, encode = make_model("model", adds_bos)
    Path("text.txt").write_text(text := prose(70, seed=1))
    ids = encode(text)
    with_bos, without = ({}, {"add_bos": False}) if adds_bos else ({"add_bos": True}, {})
    for stride in (CONTEXT, 5):
        expected = []
        for first in range(0, len(ids), stride):
            expected += losses(model, [1, *ids[first : first + CONTEXT]])[len(expected) - first :]
        ours = row("eval", m="model", data="text.txt", stride=stride, **with_bos)
        assert ours["tokens"] == len(ids)
        assert ours["loss"] == pytest.approx(statistics.mean(expected), abs=1e-4)
        bits = sum(expected) / math.log(2)
        assert ours["bits_per_byte"] == pytest.approx(bits / len(text.encode()), abs=1e-4)
    windows = [ids[first : first + CONTEXT + 1] for first in range(0, len(ids) - 1, CONTEXT)]
    expected = [loss for window in windows for loss in losses(model, window)]
    ours = row("eval", m="model", data="text.txt", **without)
    assert ours["loss"] == pytest.approx(statistics.mean(expected), abs=1e-4)


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("words", [5, 60])
def test_each_example_begins_with_one_bos_even_when_it_is_cut(words):
    model, encode = make_model("model", adds_bos=True)
    text = prose(words, seed=2) + " cat"
    ids, scored = encode(text), len(encode(" cat"))
    for typed in ("", "<s>"):
        write_lines("one.jsonl", [{"text": typed + text}])
        ours = row("eval", m="model", task="lambada", data="one.jsonl")
        expected = sum(losses(model, [1, *ids[-CONTEXT:]])[-scored:])
        assert math.log(ours["perplexity"]) == pytest.approx(expected, abs=1e-3)
        assert ours["accuracy_stderr"] is None
    write_lines("one.jsonl", [{"text": text}])
    ours = row("eval", m="model", task="lambada", data="one.jsonl", add_bos=False)
    expected = sum(losses(model, ids[-CONTEXT - 1 :])[-scored:])
    assert math.log(ours["perplexity"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("after", "before"), [("", ""), ("", " "), ("\n", "")])
def test_choices_and_their_standard_errors(after, before):
    model, encode = make_model("model", adds_bos=True)
    generator = random.Random(0)
    tasks, right = [], {"accuracy": [], "accuracy_norm": []}
    for i in range(40):
        query = prose(3, seed=i) + " [x]"
        choices = [before + prose(2, seed=generator.random()) for _ in range(2 + i % 3)]
        start = len(encode(query))
        sums = [
            sum(
                losses(model, [1, *encode(query + (after if after or before else " ") + c)])[start:]
            )
            for c in choices
        ]
        gold = sums.index(min(sums)) if i % 3 else generator.randrange(len(choices))
        by_length = [loss / len(choice) for loss, choice in zip(sums, choices, strict=True)]
        right["accuracy"].append(sums.index(min(sums)) == gold)
        right["accuracy_norm"].append(by_length.index(min(by_length)) == gold)
        tasks.append({"query": query + after, "choices": choices, "gold": gold})
    write_lines("tasks.jsonl", tasks)
    ours = row("eval", m="model", task="choices", data="tasks.jsonl")
    for name, marks in right.items():
        assert ours[name] == pytest.approx(statistics.mean(marks))
        assert ours[f"{name}_stderr"] == pytest.approx(statistics.stdev(marks) / math.sqrt(40))


@pytest.mark.parametrize(
    ("key", "value"),
    [("gold", 2), ("gold", "B"), ("choices", []), ("choices", ["a", ""]), ("query", None)],
)
def test_a_bad_question_is_named(key, value):
    make_model("model", adds_bos=True)
    good = {"query": "the", "choices": ["cat", "dog"], "gold": 0}
    write_lines("tasks.jsonl", [good, good | {key: value}])
    refused(["tasks.jsonl:2", key], "eval", m="model", task="choices", data="tasks.jsonl")
