"""`eval` against transformers: BOS, tasks, and the divergence from a reference."""

import csv
import gzip
import json
import math
import random
import statistics
from pathlib import Path

import pytest
from program import MODELS, PROGRAM, prose, refused, row, rows, run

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


@pytest.mark.parametrize("form", ["json", "jsonl.gz", "csv", "parquet"])
def test_tasks_read_every_format(form, request):
    make_model("model", adds_bos=True)
    choices = [[prose(2, seed=i + j) for j in range(3)] for i in range(8)]
    records = [
        {"text": prose(4, seed=i), "query": prose(3, seed=i), "choices": own, "gold": i % 3}
        for i, own in enumerate(choices)
    ]
    write_lines("plain.jsonl", records)
    Path("parts").mkdir()
    for file, part in [
        (Path(f"parts/a.{form}"), records[:3]),
        (Path(f"parts/b.{form}"), records[3:]),
    ]:
        if form == "json":
            file.write_text(json.dumps(part, indent=1))
        elif form == "jsonl.gz":
            file.write_bytes(gzip.compress("\n".join(map(json.dumps, part)).encode()))
        elif form == "csv":
            request.getfixturevalue("has_tables")
            cells = [(r | {"choices": json.dumps(r["choices"])}).values() for r in part]
            with file.open("w") as table:
                csv.writer(table).writerows([part[0], *cells])
        elif (PROGRAM.parent / "libbackspool_parquet.so").exists():
            table = pytest.importorskip("pyarrow").Table.from_pylist(part)
            pytest.importorskip("pyarrow.parquet").write_table(table, file)
        else:
            pytest.skip("this build has no Parquet")
    for task, limit in [("lambada", 7), ("hellaswag", 3), ("choices", 9)]:
        keys = {"m": "model", "task": task, "limit": limit}
        assert row("eval", data="parts", **keys) == row("eval", data="plain.jsonl", **keys)


def nudged(folder, vocab_size):
    """Saves a model with nearly the weights of `make_model`."""
    other, _ = make_model(folder, adds_bos=True)
    for weights in other.parameters():
        weights += 0.03 * torch.randn_like(weights)
    other.resize_token_embeddings(vocab_size, mean_resizing=False)
    other.save_pretrained(folder)
    return other


def divergence(model, reference, windows):
    """Each window comes with the number of tokens at its end that are scored."""
    own, wanted = (
        torch.cat([m(torch.tensor([ids[:-1]])).logits[0, -count:, :280] for ids, count in windows])
        .double()
        .log_softmax(1)
        for m in (model, reference)
    )
    kl = torch.nn.functional.kl_div(own, wanted, reduction="batchmean", log_target=True)
    agreement = (own.argmax(1) == wanted.argmax(1)).double().mean()
    return {"kl_divergence": kl.item(), "top1_agreement": agreement.item()}


@pytest.mark.parametrize("vocab_size", [280, 300])
def test_the_divergence_from_a_reference(vocab_size, device):
    reference, encode = make_model("reference", adds_bos=True)
    model = nudged("model", vocab_size)
    Path("text.txt").write_text(text := prose(900, seed=1))
    ids = encode(text)
    windows = [[1, *ids[first : first + CONTEXT]] for first in range(0, len(ids), CONTEXT)]
    keys = {"reference": "reference", "device": device}
    ours, same = rows("eval", "-m", "model", "-m", "reference", data="text.txt", **keys)
    expected = divergence(model, reference, [(window, len(window) - 1) for window in windows])
    assert 0.2 < expected["top1_agreement"] < 0.9
    alone = row("eval", m="model", data="text.txt", device=device)
    assert ours == pytest.approx(alone | expected, rel=1e-4)
    assert (same["kl_divergence"], same["top1_agreement"]) == (0, 1)
    assert (
        row("eval", m="reference", data="text.txt", dtype="bfloat16", **keys)["kl_divergence"] > 0
    )

    write_lines("one.jsonl", [{"text": "the dog sat xylophone"}])
    ours = row("eval", m="model", task="lambada", data="one.jsonl", **keys)
    window = [1, *encode("the dog sat xylophone")], len(encode(" xylophone"))
    assert ours == pytest.approx(ours | divergence(model, reference, [window]), rel=1e-4)

    Path("turns.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    write_lines("chat.jsonl", [{"prompt": "the cat", "completion": "a dog ran"}])
    ours = row("eval", m="model", data="chat.jsonl", chat_template="turns.jinja", **keys)
    window = encode("the cat</s>a dog ran</s>"), len(encode("a dog ran</s>"))
    assert ours == pytest.approx(ours | divergence(model, reference, [window]), rel=1e-4)


def test_a_reference_must_match(tiny):
    make_model("model", adds_bos=True)
    short, _ = make_model("short", adds_bos=True)
    short.config.max_position_embeddings = 8
    short.save_pretrained("short")
    keys = {"m": "model", "data": "text.txt", "limit": 50}
    assert row("eval", reference="short", **keys)["loss"] == row("eval", context=8, **keys)["loss"]
    refused(["short", "is 8"], "eval", reference="short", context=9, **keys)
    run("train", tiny, max_iters=1)
    refused("different tokenizers", "eval", reference="out", **keys)
    refused(["280", "37"], "eval", reference=MODELS / "llama", **keys)
