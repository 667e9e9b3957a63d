"""Each verb gives what its command does."""

import csv
import gc
import json
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from chats import turns, write_records
from package import backspool
from program import MODELS, ROOT, attempt, metrics, prose, row, rows, run, weights


@pytest.fixture
def model(chat_model, device):
    return backspool.load(chat_model, device=device, dtype="float32", max_new_tokens=20)


def as_row(result):
    keys = ("prompt_ids", "ids", "text", "finish_reason")
    logprobs = pytest.approx(result.logprobs, abs=1e-5)
    return {key: getattr(result, key) for key in keys} | {"logprobs": logprobs}


def test_a_run_is_the_commands(tiny):
    run("train", tiny, out_dir="command", dropout=0.1, bias=True)
    heard = []
    done = backspool.train(
        tiny, dropout=0.1, bias=True, seed=None, on_step=heard.append, on_evaluation=heard.append
    )
    assert weights(done) == weights("command")
    assert (done.out_dir, done.step) == ("out", 20)
    assert done.best_val_loss == min(metrics("command", "val_loss"))
    assert done.metrics == heard
    assert [line["loss"] for line in heard if "loss" in line] == metrics("command", "loss")
    assert done._repr_svg_() == Path("out/loss.svg").read_text()
    scores = backspool.evaluate(done, data="text.txt", device="cpu")
    assert {"model": "out", "task": "loss"} | scores == row(
        "eval", m="out", data="text.txt", device="cpu"
    )
    assert backspool.evaluate(backspool.load(done, device="cpu"), data="text.txt") == scores


def test_notes_go_to_standard_error_unless_quiet(tiny, capfd):
    backspool.train(tiny, out_dir="a", quiet=True)
    assert capfd.readouterr() == ("", "")
    backspool.train(tiny, out_dir="b")
    out, err = capfd.readouterr()
    assert out == "" and "parameters" in err and "step 20: train loss" in err


TEXTS = [prose(30, seed) + '"\\\u2028😀' for seed in range(60)]
CHATS = [{"messages": turns(prose(2, seed), prose(3, -seed))} for seed in range(60)]


@pytest.mark.parametrize("items", [TEXTS, [{"text": text} for text in TEXTS], CHATS])
def test_a_list_trains_as_its_file_does(tiny, chat_model, items):
    write_records("file.jsonl", [{"text": i} if isinstance(i, str) else i for i in items])
    keys = {"tokenizer": "byte", "block_size": 128, "batch_size": 2, "max_iters": 4}
    keys["chat_template"] = chat_model / "chat_template.jinja"
    run("train", tiny, dataset="file.jsonl", out_dir="command", checkpoint_interval=2, **keys)
    backspool.train(tiny, dataset=iter(items), **keys)
    assert weights("out") == weights("command")
    # Its own data is still there, for the command too.
    assert row("eval", m="out")["loss"] == row("eval", m="command")["loss"]
    assert backspool.evaluate("out", data=items) == backspool.evaluate("out", data="file.jsonl")
    assert len(list(Path("out/datasets").iterdir())) == 1


def test_a_list_lives_as_long_as_its_run(tiny):
    keys = {"tokenizer": "byte", "max_iters": 2}
    backspool.train(tiny, dataset=TEXTS, **keys)
    [first] = Path("out/datasets").iterdir()
    with pytest.raises(backspool.InputError, match="already holds a run"):
        backspool.train(tiny, dataset=TEXTS[1:], **keys)
    assert list(Path("out/datasets").iterdir()) == [first]
    backspool.train(tiny, dataset=TEXTS[1:], overwrite=True, **keys)
    [second] = Path("out/datasets").iterdir()
    assert second != first
    scores = backspool.evaluate("out")
    Path("out").rename("moved")
    assert backspool.evaluate("moved") == scores
    keys["max_iters"] = 4
    assert backspool.train(tiny, dataset=TEXTS[1:], out_dir="moved", resume=True, **keys).step == 4


def test_errors_name_keywords(tiny):
    backspool.train(tiny, max_iters=1)
    for call, words in [
        (lambda: backspool.train(tiny), "add resume=True to continue it, or overwrite=True to"),
        (lambda: backspool.train(out_dir="new"), "as in dataset='input.txt'"),
        (lambda: backspool.evaluate("out", max_new_tokens=1), "are for task='generate'"),
        (lambda: backspool.export("out", "folder", weights="q8_0"), "end out with .gguf"),
        (lambda: backspool.train(tiny, resume="or --overwrite"), "'or --overwrite'"),
    ]:
        with pytest.raises(backspool.InputError, match=re.escape(words)):
            call()


def test_a_list_of_names_is_of_files(tiny):
    Path("my notes").mkdir()
    Path("my notes/more.txt").write_text(prose(500, 1))
    run("train", tiny, dataset="text.txt,my notes", out_dir="command")
    for names in (["text.txt", "my notes"], (Path("text.txt"), "my notes/*.txt")):
        assert weights(backspool.train(tiny, dataset=names, overwrite=True)) == weights("command")
    with pytest.raises(backspool.InputError, match="txet.txt"):
        backspool.train(tiny, dataset=["text.txt", "txet.txt"], overwrite=True)
    with pytest.raises(backspool.InputError, match="my ntoes"):
        backspool.train(tiny, dataset=["text.txt", "my ntoes/more.txt"], overwrite=True)


def test_a_sweep_gives_its_rows(tiny):
    Path("sweep.yaml").write_text("base: tiny.yaml\nsweep: {n_layer: [1, 2, 3]}\nsample: {k: 3}")
    found = backspool.sweep("sweep.yaml", n_layer=[1, 2], out_dir="out")
    with open("out/results.csv", newline="") as file:
        written = list(csv.DictReader(file))
    assert [line["n_layer"] for line in found] == [1, 2]
    assert found == [{k: v if k == "status" else float(v) for k, v in w.items()} for w in written]


def test_an_adapter_is_exported_as_the_command_does(chat_model):
    done = backspool.train(
        init_from=chat_model, dataset=CHATS, lora_rank=2, block_size=128, max_iters=2, eval_iters=1
    )
    run("export", m=done.out_dir, o="command", weights="bfloat16")
    backspool.export(backspool.load(done), Path("python"), weights="bfloat16")
    files = [Path(folder, "model.safetensors").read_bytes() for folder in ("python", "command")]
    assert files[0] == files[1]


def test_a_model_and_a_run_outlast_their_names(tiny, monkeypatch, tmp_path):
    backspool.train(tiny, out_dir="first")
    keys = {"init_from": "first", "lora_rank": 2, "max_iters": 10}
    done = backspool.train(tiny, **keys)
    Path("first").rename("moved")
    model = backspool.load("out", base="moved", device="cpu")
    scores = backspool.evaluate(model, data="text.txt")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert backspool.evaluate(model, data="../text.txt") == scores
    backspool.export(model, "loaded")
    backspool.export(done, "named", base="../moved")
    files = [Path(folder, "model.safetensors").read_bytes() for folder in ("loaded", "named")]
    assert files[0] == files[1]

    monkeypatch.chdir(tmp_path)
    backspool.train(tiny, overwrite=True, seed=2, **keys | {"init_from": "moved"})
    with pytest.raises(backspool.InputError, match="changed since it was loaded"):
        backspool.export(model, "stale")
    shutil.rmtree("out")
    assert backspool.evaluate(model, data="text.txt") == scores


def test_prompts_give_what_the_command_does(model, chat_model, device):
    keys = {"m": chat_model, "device": device, "dtype": "float32", "k": 20, "seed": 5}
    assert row("sample", p="the cat", **keys) == as_row(model.generate("the cat", seed=5))
    assert rows("sample", p="a", num_samples=3, stop="dog", **keys) == [
        as_row(result) for result in model.generate("a", seed=5, num_samples=3, stop="dog")
    ]
    chat = turns("the", "cat", "a dog")
    assert row("sample", p="the", system="a", **keys) == as_row(
        model.chat(chat[:1], seed=5, system="a")
    )
    write_records("p.jsonl", [{"prompt": "the"}, {"prompt": [3, 4]}, {"messages": chat}])
    results = model.generate(["the", [3, 4], chat], seed=5)
    assert rows("sample", prompts="p.jsonl", **keys) == [
        as_row(result) | {"index": index, "seed": result.seed}
        for index, result in enumerate(results)
    ]
    assert model.chat([chat, chat], seed=6)[1].ids == results[2].ids
    assert model.generate([]) == []


def test_a_template_gets_its_variables(model):
    Path("own.jinja").write_text("{{ word }}{{ messages[0].extra[0] }}")
    chat = [{"role": "user", "content": "", "extra": [" cat"]}]
    result = model.chat(chat, chat_template="own.jinja", chat_template_kwargs={"word": "the"})
    assert model.decode(result.prompt_ids) == "the cat"
    Path("own.jinja").write_text("{{ tools[0].name }} {{ messages[0].role }}")
    chat = [{"role": "developer", "content": ""}]
    stream = model.stream(chat, chat_template="own.jinja", tools=[{"name": "a"}])
    assert model.decode(stream.result.prompt_ids) == "a system"
    result = model.chat(turns("a", "the c"), continue_final_message=True, max_new_tokens=1)
    assert model.decode(result.prompt_ids) == "[user]a\n[assistant]the c"


def test_streams_join_into_what_generate_gives(model):
    generator = random.Random(0)
    for seed in range(20):
        prompt = generator.choice(["", "the cat", [5, 6], turns("a")])
        keys = {"seed": seed, "temperature": 3, "max_new_tokens": generator.randrange(40)}
        keys["stop"] = generator.sample(["木", "t t", " an"], generator.randrange(3))
        stream, other = model.stream(prompt, **keys), model.stream("a")
        pieces = []
        for piece in stream:
            pieces.append(piece)
            next(other, None)
        whole = model.generate(prompt, **keys)
        assert all(pieces) and "".join(pieces) == whole.text
        assert (stream.result.ids, stream.result.finish_reason) == (whole.ids, whole.finish_reason)


def test_a_closed_stream_ends_and_keeps_its_result(model):
    with model.stream("the", max_new_tokens=30, ignore_eos=True) as stream:
        first = next(stream)
    assert list(stream) == [] and stream.result.text == first
    assert 0 < len(stream.result.ids) < 30


def test_a_stream_outlives_its_model(chat_model):
    stream = backspool.load(chat_model).stream("the", max_new_tokens=9, ignore_eos=True)
    gc.collect()
    assert "".join(stream) and len(stream.result.ids) == 9


def test_threads_share_a_model(model):
    alone = [model.generate("the", seed=seed).ids for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: model.generate("the", seed=seed).ids, range(8))) == alone


def test_logits_are_those_of_transformers(device):
    np = pytest.importorskip("numpy")
    stored = pytest.importorskip("safetensors.numpy").load_file(
        MODELS / "llama/expected.safetensors"
    )
    model = backspool.load(MODELS / "llama", device=device, dtype="float32")
    ids = stored["ids"][0, :-1].astype(np.int64)
    logits = model.logits(ids)
    assert logits.dtype == np.float32 and logits.shape == (len(ids), model.vocab_size)
    np.testing.assert_allclose(logits, stored["logits"][0], atol=1e-4, rtol=1e-4)
    best = model.generate(ids[None, :3], max_new_tokens=np.int64(1), temperature=np.float32(0))
    assert best[0].ids == [logits[2].argmax()]


def test_text_becomes_ids_and_back(model, chat_model):
    text = "the 😀\0 café"
    assert model.encode(text) == row("tokenize", m=chat_model, input=text.encode())["ids"]
    assert model.decode(model.encode(text, add_special=False)) == text
    assert model.decode(model.encode("😀", add_special=False)[:1]) == "\ufffd"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("backspool.train(tiny, n_layers=2)", "did you mean n_layer"),
        ("backspool.train(tiny, max_steps=2)", "use max_iters"),
        ("backspool.train(tiny, n_layer=[1, 2])", "give it one value"),
        ("backspool.train(tiny, n_layer=object())", "n_layer is a object"),
        ("backspool.train(tiny, dataset=[])", "dataset"),
        ("backspool.train(tiny, dataset={'text': ['a']})", "give a list"),
        ("backspool.train(tiny, dataset=['a b', None])", "dataset[1] is a NoneType"),
        ("backspool.train(tiny, dataset=[{'text': {1}}])", "dataset[0]: a set"),
        ("backspool.train(tiny, dataset=[{'body': 'a'}])", "body"),
        ("backspool.train('missing.yaml')", "missing.yaml"),
        ("backspool.load('./gone\\udcff')", "gone"),
        ("backspool.load('a\\0b')", "NUL"),
        ("backspool.load('./' + 'a' * 5000)", "aaa"),
        ("backspool.load(model.name, temperature=-1)", "at least 0"),
        ("backspool.export(model, '.')", "already exists"),
        ("backspool.export(model, '')", "no name"),
        ("backspool.evaluate(model, device='cpu')", "device"),
        ("model.generate(None)", "the prompt is a NoneType"),
        ("model.generate(b'a')", "the prompt is a bytes"),
        ("model.generate('\\ud800')", "not UTF-8"),
        ("model.generate(['a', [999]])", "prompt 2"),
        ("model.generate([2**40])", "not a token id"),
        ("model.generate([1.5])", "whole numbers"),
        ("model.generate('a', file='text.txt')", "unknown key"),
        ("model.chat('Hi')", "a list of messages"),
        ("model.chat([])", "a list of messages"),
        ("model.chat([{'content': 'Hi'}])", "role"),
        ("model.chat([{'role': 'User', 'content': 'Hi'}])", "knows no role"),
        ("model.chat([{'role': 'user'}], chat_template_kwargs='a')", "chat_template_kwargs"),
        ("model.generate('a', tools=[{}])", "is for a chat"),
        ("model.generate('a', n=2)", "use num_samples"),
        ("backspool.evaluate(model, data=[])", "data is empty"),
        ("model.stream('a', num_samples=2)", "one sample"),
        ("model.logits([])", "no tokens"),
        ("model.encode(['a'])", "give a str"),
        ("model.decode([999])", "past the vocabulary"),
    ],
)
def test_bad_input_is_a_value_error(tiny, chat_model, call, words):
    names = {"backspool": backspool, "tiny": tiny, "model": backspool.load(chat_model)}
    with pytest.raises(ValueError, match=re.escape(words)) as caught:
        eval(call, names)
    assert caught.type is backspool.InputError
    assert not Path("out").exists()


def test_a_failure_has_its_own_type(tiny):
    with pytest.raises(backspool.Diverged):
        backspool.train(tiny, learning_rate=1e30)


def test_docstrings_list_the_commands_keys():
    def keys(text):
        return {name.replace("-", "_") for name in re.findall(r"^  (?:--)?(\w[\w-]*)", text, re.M)}

    for command, functions, own in [
        ("train", [backspool.train], []),
        ("eval", [backspool.evaluate], ["model"]),
        ("export", [backspool.export], ["model", "out"]),
        (
            "sample",
            [backspool.load, backspool.Model.generate],
            ["model", "prompt", "file", "prompts"],
        ),
    ]:
        documented = keys("\n".join(function.__doc__ for function in functions))
        assert documented | {"json", *own} == keys(run(command, "--help").out)


def test_the_package_has_the_command():
    result = subprocess.run([sys.executable, "-m", "backspool", "--version"], capture_output=True)
    assert result.stdout.decode() == f"backspool {backspool.__version__}\n"
    result = subprocess.run([sys.executable, "-m", "backspool", "nonsense"], capture_output=True)
    assert (result.returncode, result.stderr) == (2, attempt("nonsense").stderr)


def test_the_types_are_checked(monkeypatch):
    pytest.importorskip("mypy")
    monkeypatch.setenv("MYPYPATH", str(ROOT / "python"))
    Path("use.py").write_text(
        "import backspool\n"
        "model = backspool.load(backspool.train(seed=2, dataset=[{'text': 'a'}], on_step=print))\n"
        "model.generate('a').text + model.generate([1]).text + model.generate(['a'])[0].text\n"
        "model.generate('a', num_samples=2)[1].text + ''.join(model.stream('a'))\n"
        "model.chat([{'role': 'user'}]).text + model.chat([[{'role': 'user'}]])[0].text\n"
        "model.generate(['a']).text\n"
        "model.encode([1])\n"
        "backspool.train(lora_rnak=16)\n"
        "backspool.train(state_dtype='float16')\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--output=json", "use.py"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    errors = [e for e in map(json.loads, lines) if e["severity"] == "error"]
    assert [(e["file"], e["line"]) for e in errors] == [("use.py", line) for line in range(6, 10)]


def test_the_stubs_name_what_the_module_has():
    stubs = (ROOT / "python/backspool/_core.pyi").read_text()
    core = backspool._core
    names = [*dir(core), *dir(core.Model), *dir(core.Stream)]
    declared = re.findall(r"(?:def |class |^(?=\w+:))([a-zA-Z]\w*)", stubs, re.M)
    assert sorted(declared) == sorted(name for name in names if not name.startswith("_"))
