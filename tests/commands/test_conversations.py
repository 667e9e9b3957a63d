import csv
import json
import random
import re
from pathlib import Path

import pytest
from chats import turns, write_records
from program import (
    HAS_MPI,
    MODELS,
    attempt,
    metrics,
    mpirun,
    prose,
    refused,
    row,
    run,
    weights,
)

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ note }}{% for m in messages %}"
    "{{ m.role[0] }}:{{ m.content }}{{ m.tool_calls | tojson if 'tool_calls' in m }}. {% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def pairs(count, seed=0):
    generator = random.Random(seed)
    texts = [prose(generator.randint(1, 4), generator.random()) for _ in range(2 * count)]
    return [{"prompt": a, "completion": b} for a, b in zip(texts[::2], texts[1::2], strict=True)]


@pytest.fixture
def chat(tiny):
    """A config that trains on conversations."""
    Path("own.jinja").write_text(TEMPLATE)
    write_records("chats.jsonl", pairs(60))
    Path("chat.yaml").write_text(
        "base: tiny.yaml\ndataset: chats.jsonl\ntokenizer: byte\nchat_template: own.jinja\n"
        "model: llama\nblock_size: 64\nout_dir: out\n"
    )
    return "chat.yaml"


def shown(config, **keys):
    log = run("train", config, "--overwrite", max_iters=0, eval_interval=0, **keys).err
    return re.search("⟦ ⟧: (.*)", log)[1]


SHARE_GPT = [{"from": who, "value": who} for who in ["system", "human", "gpt"]]
PAIR = {"prompt": "Hi", "completion": "Yo"}


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        ({"messages": turns("A", "B", "C", "D", "E")}, {}, "u:A. a:⟦B.⟧ u:C. a:⟦D.⟧ u:E. "),
        ({"messages": turns("A", "B")[1:] * 2}, {}, "a:⟦B.⟧ a:⟦B.⟧ "),
        ({"messages": turns("A", "")}, {}, "u:A. a:⟦.⟧ "),
        ({"conversations": SHARE_GPT}, {}, "s:system. u:human. a:⟦gpt.⟧ "),
        (PAIR, {}, "u:Hi. a:⟦Yo.⟧ "),
        ({"conversation": turns("A", "B")}, {}, "u:A. a:⟦B.⟧ "),
        (
            {"instruction": "C", "output": "D", "history": [["A", "B"]]},
            {},
            "u:A. a:⟦B.⟧ u:C. a:⟦D.⟧ ",
        ),
        (
            {"instruction": "A", "input": "B", "to": "C"},
            {"prompt_field": "Instruction", "completion_field": "to"},
            r"u:A\n\nB. a:⟦C.⟧ ",
        ),
        ({"messages": turns("A", [{"type": "text", "text": "B"}])}, {}, "u:A. a:⟦B.⟧ "),
        (PAIR, {"train_on": "all"}, "u⟦:Hi. a:Yo. ⟧"),
        (PAIR, {"chat_template": "none"}, r"Hi⟦Yo\n⟧"),
        (PAIR, {"tokenizer": "char"}, "u:Hi. a:⟦Yo.⟧ "),
        (PAIR, {"tokenizer": "bpe", "vocab_size": 257, "chat_template": ""}, "Hi⟦Yo<|endoftext|>⟧"),
        (PAIR | {"system": "S", "chat_template_kwargs": {"note": "!"}}, {}, "!s:S. u:Hi. a:⟦Yo.⟧ "),
        (PAIR | {"text": "T"}, {"text_field": ""}, "u:Hi. a:⟦Yo.⟧ "),
        ({"Q": "é", "A": "ß"}, {"prompt_field": "q", "completion_field": "a"}, "u:é. a:⟦ß.⟧ "),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {}, r"u:Add\n\n1 2. a:⟦3.⟧ "),
        ({"instruction": "Add", "input": "", "output": "0"}, {}, "u:Add. a:⟦0.⟧ "),
        (
            {"prompt": turns("A", "B", "C"), "completion": turns("", "D")[1:]},
            {},
            "u:A. a:B. u:C. a:⟦D.⟧ ",
        ),
    ],
)
def test_records(chat, record, keys, expected):
    write_records("chats.jsonl", [record])
    assert shown(chat, **keys) == expected


def test_generation_tags_decide_and_a_weight_of_zero_skips(chat):
    Path("own.jinja").write_text(
        "{% macro reply(m) %}a{% generation %}:{{ m.content }}{% endgeneration %}{% endmacro %}"
        "{% for m in messages %}{{ reply(m) if m.role == 'assistant' else m.content }}.{% endfor %}"
    )
    messages = turns("A", "B", "C", "D")
    write_records("chats.jsonl", [{"messages": messages}])
    assert shown(chat) == "A.a⟦:B⟧.C.a⟦:D⟧."
    messages[1]["weight"] = 0
    write_records("chats.jsonl", [{"messages": messages}])
    assert shown(chat) == "A.a:B.C.a⟦:D⟧."


@pytest.mark.parametrize("name", ["chats.json", "chats.csv", "chats.parquet"])
def test_every_format_gives_the_same_examples(chat, name):
    messages = turns("A", "B")
    messages[1]["tool_calls"] = [{"z": 1, "a": 2}]
    record = {"messages": messages, "tools": [{"y": "é", "b": 1}]}
    if name.endswith("json"):
        Path(name).write_text(json.dumps([record], indent=1))
    elif name.endswith("csv"):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([record, map(json.dumps, record.values())])
    else:
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.Table.from_pylist([record]), name)
    if "convert it to JSON Lines" in attempt("train", chat, dataset=name, max_iters=0).err:
        pytest.skip("this build cannot read the format")
    assert shown(chat, dataset=name) == '[{"y": "é", "b": 1}]u:A. a:⟦B[{"z": 1, "a": 2}].⟧ '


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": []}, "list of messages"),
        ({"messages": "Hi"}, "JSON"),
        ({"messages": ["Hi"]}, "message 1 has no role"),
        ({"messages": [*turns("A"), {"role": "assistant"}]}, "message 2 has no content"),
        ({"messages": turns("A", 4)}, "make it a string"),
        ({"conversations": [{"from": "robot", "value": "A"}]}, "robot"),
        ({"prompt": "A", "completion": 4}, "completion"),
        ({"prompt": "A"}, "completion_field"),
        ({"prompt": "A", "completion": None}, "completion is"),
        ({"instruction": "A", "output": "B", "history": ["C"]}, "pairs"),
        (PAIR | {"tools": 1}, "tools"),
        (PAIR | {"system": 1}, "system"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(chat, record, words):
    write_records("chats.jsonl", [PAIR, PAIR, record])
    refused(["chats.jsonl:3", words], "train", chat)
    assert not Path("out").exists()


def test_a_table_has_lists_and_missing_values_in_its_cells(chat, has_tables):
    lists = [json.dumps([message]) for message in turns("A", "B")]
    table = [["text", "prompt", "completion"], ["", *lists], ["Doc", "", ""], ["", "C", ""]]
    with open("mix.csv", "w", newline="") as file:
        csv.writer(file).writerows(table)
    log = run("train", chat, dataset="mix.csv", max_iters=0, val_fraction=0).err
    assert "u:A. a:⟦B.⟧" in log and "1 with no reply" in log and "training: 2 examples" in log


def test_a_field_that_no_record_has_is_refused(chat):
    write_records("chats.jsonl", [{"text": "T", "question": "A", "answer": "B"}])
    refused("questoin", "train", chat, prompt_field="questoin", completion_field="anwser")


def test_what_cannot_be_learnt_is_refused(chat):
    refused(["chats.jsonl", "block_size"], "train", chat, block_size=3)
    refused(
        ["chats.jsonl:1", "conversation"], "prepare", "chats.jsonl", tokenizer="byte", o="tokens"
    )
    refused("missing.jinja", "train", chat, chat_template="missing.jinja")
    write_records("chats.jsonl", [{"messages": turns("A")}])
    refused(["chats.jsonl", "assistant"], "train", chat)
    refused(["chats.jsonl:1", "chat_template"], "train", chat, chat_template="none")
    Path("own.jinja").write_text("{{ raise_exception('No') }}")
    refused(["chats.jsonl:1", "objects: No"], "train", chat)


def test_the_start_says_what_was_cut_or_left_out(chat):
    records = [PAIR, {"messages": turns("A", "B", "C", "d" * 99)}, PAIR | {"prompt": "a" * 99}]
    write_records("chats.jsonl", [*records, {"messages": turns("A")}])
    log = run("train", chat, max_iters=0, val_fraction=0).err
    assert re.search(r"of 4 conversations, 2 were cut to fit 65 tokens \(1 .* 1 with no reply", log)
    assert "training: 2 examples with 21 tokens, of which 5 count, in 1 row" in log


def test_an_epoch_has_each_example_once(chat):
    """Without learning, the updates' losses average to the loss of the data."""
    records = [{"prompt": "a" * (1 + i % 9), "completion": f"{i:05}" * 6} for i in range(11)]
    write_records("chats.jsonl", records)
    run("train", chat, epochs=2, learning_rate=0, val_fraction=0)
    losses, whole = metrics("out", "loss"), row("eval", m="out", data="chats.jsonl")
    assert whole["tokens"] == 11 * 31
    assert losses[:3] != losses[3:]
    for a, b, last in [losses[:3], losses[3:]]:
        assert (4 * a + 4 * b + 3 * last) / 11 == pytest.approx(whole["loss"], abs=1e-5)


LAYOUTS = [{}, {"tensor_parallel": 2}, {"pipeline_parallel": 2}]


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
@pytest.mark.costly
def test_splitting_an_update_changes_nothing(chat, layout):
    if layout is not None and not HAS_MPI:
        pytest.skip("there is no MPI here")
    keys = {"epochs": 1.2, "dropout": 0.1, "eval_iters": 99}
    run("train", chat, batch_size=12, out_dir="whole", **keys)
    ranks = {} if layout is None else {"prefix": mpirun(2)} | layout
    run("train", chat, batch_size=3, gradient_accumulation_steps=4, **keys, **ranks)
    for name in ["loss", "grad_norm", "val_loss"]:
        assert metrics("out", name) == pytest.approx(metrics("whole", name), rel=1e-4)


def test_a_run_resumes_exactly_on_another_day_and_without_its_template(chat):
    Path("own.jinja").write_text("{{ strftime_now('%d') }}" + TEMPLATE)
    keys = {"decay_lr": False, "warmup_iters": 0, "env": {"TZ": "EAST-13"}}
    run("train", chat, max_iters=30, out_dir="whole", **keys)
    run("train", chat, max_iters=7, **keys)
    Path("own.jinja").unlink()
    run("train", chat, "--resume", max_iters=30, **keys | {"env": {"TZ": "WEST+12"}})
    assert weights("out") == weights("whole")
    assert row("eval", m="out/last")["loss"] == pytest.approx(
        metrics("out", "val_loss")[-1], abs=1e-5
    )
    refused(["train_on", "changed"], "train", chat, "--resume", train_on="all")
    Path("own.jinja").write_text("Be brief. " + TEMPLATE)
    assert "own.jinja has changed" in run("train", chat, "--resume", max_iters=31).err
    write_records("chats.jsonl", [*pairs(60)[:-1], PAIR])
    refused(["chats.jsonl", "changed"], "train", chat, "--resume")


def test_documents_count_whole_and_weights_choose_between_entries(chat):
    write_records("mixed.jsonl", [{"text": "x" * 200}, PAIR])
    run("train", chat, dataset="chats.jsonl,text.txt", dataset_weights="1,0", max_iters=3)
    run(
        "train",
        chat,
        dataset="chats.jsonl,mixed.jsonl",
        dataset_weights="1,0",
        max_iters=3,
        out_dir="b",
    )
    assert metrics("out", "loss") == metrics("b", "loss")
    assert row("eval", m="out", data="mixed.jsonl")["tokens"] == 200 + 3
    assert row("eval", m="out", data="mixed.jsonl", limit=70)["tokens"] == 70


def test_a_sweep_over_conversations(chat):
    Path("sweep.yaml").write_text(
        "base: chat.yaml\nepochs: 1\nsweep: {n_layer: [1, 2]}\nsample: {prompt: Hi, k: 4}\n"
    )
    run("sweep", "sweep.yaml", out_dir="runs")
    assert run("sweep", "sweep.yaml", out_dir="runs").err.count("skipped") == 2
    samples = [file.read_text() for file in Path("runs").glob("*/samples.txt")]
    assert [text[:8] for text in samples] == ["u:Hi. a:"] * 2


def test_only_a_rotary_model_outgrows_its_context():
    Path("ids.bin").write_bytes(bytes(2000))
    keys = {"dataset": "ids.bin", "block_size": 50, "max_iters": 1, "eval_iters": 1}
    refused("context", "train", init_from=MODELS / "gpt2", **keys)
    assert "grows from 40" in run("train", init_from=MODELS / "llama3", out_dir="out", **keys).err
    assert json.loads(Path("out/last/config.json").read_text())["max_position_embeddings"] == 50


def test_empty_rows_are_not_computed_or_counted(chat):
    write_records("few.jsonl", pairs(1))
    keys = {"dataset": "few.jsonl", "val_fraction": 0, "max_iters": 3}
    run("train", chat, out_dir="one", batch_size=1, **keys)
    log = run("train", chat, batch_size=8, gradient_accumulation_steps=2, **keys).out
    assert weights("out") == weights("one")
    for rate, ms in zip(
        metrics("out", "tokens_per_s"), re.findall(r"time (\S+)ms", log), strict=True
    ):
        assert 64 / rate * 1000 == pytest.approx(float(ms), abs=0.01)
