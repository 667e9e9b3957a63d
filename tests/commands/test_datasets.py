"""Which files a dataset stands for, how they become documents and splits, and that they stay so."""

import http.server
import json
import os
import random
import re
import resource
import shutil
import signal
import struct
import subprocess
import threading
from pathlib import Path

import pytest
from corpora import WITH_BOS, ids_of, prepared, read_back, stored_ids, write
from program import (
    ROOT,
    command_line,
    metrics,
    prose,
    refused,
    row,
    rows,
    run,
    start,
    wait_for,
    weights,
)


def splits_of(result):
    counts = re.search(r"([\d,]+) training tokens and ([\d,]+) validation tokens", result.err)
    return tuple(int(count.replace(",", "")) for count in counts.groups())


def test_documents_begin_with_bos_and_end_with_eos():
    a, b = ids_of("ab")
    files = [write("a.txt", "a"), write("empty.txt", ""), write("b.txt", "b")]
    records = write("ab.jsonl", '{"text": "a"}\n{"text": "b"}')
    typed = write("typed.jsonl", '{"text": "<s>a"}\n{"text": "<s>b</s>"}')
    for inputs in (files, [records], [typed]):
        assert prepared(*inputs, tokenizer=WITH_BOS) == [1, a, 2, 1, b, 2]
    assert prepared("a.txt", tokenizer=WITH_BOS) == [1, a, 2]
    assert prepared(records, tokenizer=WITH_BOS, add_bos=False) == [a, 2, b, 2]


def test_add_bos_overrides_a_tokenizer_that_adds_none():
    description = json.loads((WITH_BOS / "tokenizer.json").read_text())
    write("plain/tokenizer.json", json.dumps(description | {"post_processor": None}))
    write("plain/tokenizer_config.json", '{"bos_token": "<s>"}')
    text = "a b " * 400_000  # It is encoded in many parts.
    write("a.txt", text)
    assert prepared("a.txt", tokenizer="plain") == [*ids_of(text), 2]
    assert prepared("a.txt", "--add-bos", tokenizer="plain") == [1, *ids_of(text), 2]
    refused(["add_bos", "no BOS"], "prepare", "a.txt", add_bos=True, tokenizer="byte", o="b")


def test_files_do_not_run_into_each_other():
    files = [write("a.txt", "end"), write("b.txt", "start")]
    assert read_back(*files) == "end\nstart\n"
    assert len(prepared(*files, tokenizer="char")) == len("end\nstart\n")
    assert read_back("a.txt") == "end"


def test_an_unknown_character_is_placed_in_any_format():
    keys = {"tokenizer": WITH_BOS, "o": "tokens"}
    write("long.txt", "a line of text\n" * 99_999 + "Z")
    refused("long.txt:100000:", "prepare", write("a.txt", "a"), "long.txt", **keys)
    refused("all.txt:2:", "prepare", write("all.txt", "a\n" + "Z " * 400_000), **keys)
    refused("a.json:2:", "prepare", write("a.json", '["a",\n"\\u00e9"]'), **keys)


def test_the_tail_of_each_entry_is_held_out(tiny):
    a, b = "ab" * 950, "cd" * 50
    write("a.txt", a[:-1]), write("b.txt", b[:-1])
    keys = {"tokenizer": "byte", "max_iters": 3}
    assert splits_of(run("train", tiny, dataset="a.txt,b.txt", **keys)) == (1800, 200)
    write("train.txt", a[:1710] + b[:90]), write("val.txt", f"{a[1710:-1]}\n{b[90:-1]}\n")
    run("train", tiny, dataset="train.txt", val_dataset="val.txt", out_dir="split", **keys)
    assert weights("out") == weights("split")
    assert metrics("out", "val_loss") == metrics("split", "val_loss")


def test_an_entry_with_its_own_split_leaves_the_others_theirs(tiny):
    write("own/train.bin", struct.pack("<500H", *range(1, 101), *[7] * 400))
    write("own/val.bin", struct.pack("<30H", *[9] * 30))
    write("b.txt", "b" * 199)
    keys = {"tokenizer": "byte", "max_iters": 0}
    assert splits_of(run("train", tiny, dataset="own,b.txt", **keys)) == (680, 50)
    keys |= {"dataset": "text.txt", "val_dataset": "own,b.txt", "out_dir": "both"}
    assert splits_of(run("train", tiny, **keys))[1] == 230


def test_a_folders_other_splits_are_not_trained_on(tiny):
    for name, size in [("train", 400), ("dev", 50), ("test", 70), ("latest", 99)]:
        write(f"set/{name}.txt", "a" * size)
    keys = {"tokenizer": "byte", "max_iters": 0}
    result = run("train", tiny, dataset="set", **keys)
    assert splits_of(result) == (501, 50)
    assert "used for that: dev.txt" in result.err and "left out: test.txt" in result.err
    assert "left out: test.txt" in run("prepare", "set", tokenizer="byte", o="tokens").err
    assert splits_of(run("train", tiny, "--overwrite", dataset="tokens", **keys)) == (501, 50)
    Path("set/dev.txt").unlink()
    assert splits_of(run("train", tiny, "--overwrite", val_dataset="set", **keys))[1] == 171
    write("only/test.txt", "a" * 400)
    refused(["only", "test.txt", "name it"], "train", tiny, "--overwrite", dataset="only")
    run("train", tiny, "--overwrite", dataset="only/test.txt", **keys)


@pytest.mark.parametrize("training", ["train.bin", "shard_0.bin"])
def test_token_files_go_to_the_split_that_they_name(tiny, training):
    for name, size in [(training, 400), ("valid.bin", 50), ("test.bin", 70)]:
        write(f"set/{name}", struct.pack(f"<{size}H", *[7] * size))
    result = run("train", tiny, dataset="set", vocab_size=16, max_iters=0)
    assert splits_of(result) == (400, 50) and "left out: test.bin" in result.err


@pytest.fixture
def tree():
    for name in ("c/top.txt", "c/a/one.txt", "c/a/b/two.txt", "c/.git/no.txt", "far/linked.txt"):
        write(name, Path(name).stem)
    Path("c/link").symlink_to("../far")
    Path("c/a/loop").symlink_to("..")


def test_patterns_reach_any_depth(tree):
    for pattern in ("c/**/*.txt", "c/**.txt", "c/**", "c/**/*", "c", "c/"):
        assert read_back(pattern) == "two\none\nlinked\ntop\n", pattern
    assert read_back("c/*/*.txt") == "one\nlinked\n"
    assert read_back("**/t??.txt") == "two\ntop\n"
    shutil.copytree("far", "copy [1]")
    assert read_back("copy [1]/*.txt") == "linked"
    refused("c/**/*.csv", "prepare", "c/**/*.csv", tokenizer="byte", o="none")


def test_a_folder_names_the_files_that_it_skips():
    for name in ("d/a.txt", "d/README.md", "d/cover.png", "d/more/part-0", "d/_SUCCESS"):
        write(name, '{"text": "' + Path(name).stem + '"}')
    write("d/more/b.JSONL", '{"text": "b"}')
    result = run("prepare", "d", tokenizer="byte", o="tokens")
    assert "README.md, _SUCCESS, cover.png, more/part-0" in result.err
    assert bytes(stored_ids("tokens/train.bin")) == b'{"text": "a"}\nb\n'
    assert read_back("d", data_format="jsonl") == "b\npart-0\n"
    os.remove("d/more/b.JSONL")
    refused(["d/more", "data_format"], "prepare", "d/more", tokenizer="byte", o="none")


def test_a_folder_of_tokens_names_the_files_that_it_skips(tiny):
    run("prepare", "text.txt", tokenizer="char", o="tokens")
    assert "skipped" not in run("train", tiny, dataset="tokens", max_iters=0).err
    shutil.copy("tokens/train.bin", "tokens/extra.bin")
    assert "extra.bin" in run("train", tiny, "--overwrite", dataset="tokens", max_iters=0).err


def test_a_run_within_its_dataset_is_not_part_of_it(tiny):
    for i, dataset in enumerate((".", "**/*.txt")):
        keys = {"dataset": dataset, "out_dir": f"out/{i}"}
        first = run("train", tiny, max_iters=1, **keys)
        again = run("train", tiny, "--resume", max_iters=2, **keys)
        assert splits_of(first) == splits_of(again)
        assert f"out/{i}, which is a run's folder" in again.err


def test_training_on_what_is_meant_to_be_held_out_gets_a_note(tiny):
    for name in ("train-00.txt", "Test.txt", "validation/0.txt", "latest.txt"):
        write(f"d/{name}", prose(300))
    keys = {"dataset": "d", "max_iters": 0}
    notes = run("train", tiny, val_dataset="d/../d/latest.txt", **keys).err
    assert "left out: Test.txt\n" in notes and "replaced by val_dataset: validation/0.txt" in notes
    assert "val_dataset, so trained on: latest.txt\n" in notes
    notes = run("train", tiny, "--overwrite", dataset="d/*.txt", max_iters=0).err
    assert "with its training files: Test.txt\n" in notes


def test_a_list_that_the_shell_expanded(tiny):
    files = [write(f"{i}.txt", prose(300, i)) for i in range(3)]
    run("train", tiny, dataset=",".join(files), max_iters=2)
    orders = [
        [tiny, "--dataset", *files],
        ["--dataset", *files, tiny],
        [tiny, f"--dataset={files[0]}", *files[1:]],
        ["--dataset=" + ",".join(files), shutil.copy(tiny, "config")],
    ]
    for i, order in enumerate(orders):
        run("train", *order, max_iters=2, out_dir=f"out{i}")
        assert weights(f"out{i}") == weights("out")
    scores = rows("eval", "-m", "out0", "out1", "--data", *files)
    assert [score["tokens"] for score in scores] == [
        sum(len(prose(300, i)) + 1 for i in range(3)) - 1
    ] * 2


def test_every_verb_takes_the_data_keys(tiny):
    texts = [prose(99, i) for i in range(9)]
    write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    write("rows", json.dumps([{"body": text} for text in texts]))
    keys = {"data_format": "json", "text_field": "body"}
    result = run("train", tiny, dataset="rows", max_iters=2, **keys)
    assert "read 1 file (rows) with 9 documents" in result.err
    assert "tokenizer char" in result.err
    assert sum(splits_of(result)) == sum(len(text) + 1 for text in texts)
    write("sweep.yaml", "base: tiny.yaml\nsweep: {seed: [1337]}\nsample: {max_new_tokens: 1}")
    run("sweep", "sweep.yaml", dataset="rows", max_iters=2, out_dir="swept", **keys)
    run("train", tiny, dataset="a.jsonl", max_iters=2, out_dir="plain")
    assert weights("out") == weights("plain") == weights("swept/seed1337")
    assert row("eval", m="out", data="rows", **keys) == row("eval", m="out", data="a.jsonl")
    assert row("eval", m="out")["loss"] == row("eval", m="plain")["loss"]


def test_a_web_page_is_not_taken_for_the_file_that_a_url_names(tiny):
    answers = [b"<html><body>Please sign in</body></html>" * 99]

    class Host(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(answers[-1])

    with http.server.HTTPServer(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/input.txt"
        env = {"HF_HOME": str(Path("cache").absolute()), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        refused([url, "HTML", "data_format"], "train", tiny, dataset=url, env=env)
        answers.append(b"the file itself")
        assert read_back(url, env=env) == "the file itself"
        server.shutdown()


def test_a_run_of_an_earlier_data_rule_resumes_under_todays():
    shutil.copytree(ROOT / "tests/fixtures/version_1", ".", dirs_exist_ok=True)
    write("text.txt", "a stored run must always open\n" * 19)
    keys = {"out_dir": "run", "dataset": "text.txt"}
    log = run("train", "run.yaml", "--resume", max_iters=7, data_rule=1, **keys).err
    assert "earlier release's data rule" in log and "data_rule means nothing here" in log
    assert metrics("run", "iter")[-1] == 6 and row("eval", m="run/last")["tokens"] > 0
    write("text.txt", "a stored run must always open\n" * 18)
    refused(["text.txt", "changed"], "train", "run.yaml", "--resume", max_iters=9, **keys)


def test_a_stored_run_keeps_its_division_of_conversations():
    """Its folder has a test.jsonl, and its one tail is from that. Its config has a data_rule."""
    shutil.copytree(ROOT / "tests/fixtures/rule_2", ".", dirs_exist_ok=True)
    resume = ("train", "run.yaml", "--resume", "--out_dir=run")
    refused("train_on", *resume, train_on="all")
    assert "data_rule means nothing here" in run(*resume, max_iters=6).err
    log = run(*resume, max_iters=7).err
    assert "training: 27 examples" in log and "data rule" not in log and "data_rule" not in log
    assert row("eval", m="run/last")["tokens"] > 0
    assert "training: 18 examples" in run("train", "run.yaml", max_iters=1, out_dir="new").err
    write("chats/test.jsonl", '{"prompt": "a", "completion": "1"}')
    refused(["chats", "changed"], *resume, max_iters=8)


def test_a_stored_run_and_sweep_go_on_with_a_file_named_as_a_split():
    shutil.copytree(ROOT / "tests/fixtures/tuned_1", ".", dirs_exist_ok=True)
    shutil.copytree("swept/seed1", "alone")
    Path("data").mkdir()
    Path("text.txt").rename("data/test.txt")
    expected = json.loads(Path("losses.jsonl").read_text().splitlines()[-1])["val_loss"]
    for updates in (10, 20):
        run("train", "--resume", out_dir="alone", base="base", dataset="data", max_iters=updates)
        run("sweep", "sweep.yaml", dataset="data", max_iters=updates, seed="1,2")
    for folder in ("alone", "swept/seed1"):
        assert metrics(folder, "val_loss")[-1] == pytest.approx(expected, abs=1e-5)
        assert row("eval", m=f"{folder}/last")["tokens"] == 680 // 10 - 1
    refused("other splits", "train", init_from="base", dataset="data", out_dir="new")


def test_a_stored_run_skips_the_shards_that_it_skipped():
    shutil.copytree(ROOT / "tests/fixtures/version_1", ".", dirs_exist_ok=True)
    shutil.copy("tokens/train.bin", "tokens/dev.bin")
    for updates in (6, 7):
        keys = {"out_dir": "run", "dataset": "tokens", "max_iters": updates}
        log = run("train", "run.yaml", "--resume", **keys).err
        assert "skipped in" in log and "dev.bin" in log and "data rule" not in log


def test_a_token_file_goes_with_a_tokenizer_whose_side_files_add_tokens(tiny):
    shutil.copytree(WITH_BOS, "tokenizer")
    prepared(write("a.txt", "a stored run must always open\n" * 9), tokenizer="tokenizer")
    write("prepared/added_tokens.json", json.dumps({"run": 36}))
    assert row("tokenize", "--no-special", m="prepared", p="run")["ids"] == [36]
    run("train", tiny, dataset="prepared", max_iters=1)


@pytest.mark.parametrize("at", [2_345_678, 4_999_999], ids=["training", "validation"])
def test_resuming_notices_one_changed_token(tiny, at):
    ids = bytearray(10_000_000)
    ids[::2] = ids[1::2] = random.Random(0).randbytes(5_000_000).translate(bytes([0, 1] * 128))
    keys = {"dataset": write("ids.bin", ids), "vocab_size": 300}
    run("train", tiny, max_iters=1, **keys)
    ids[2 * at] ^= 1
    write("ids.bin", ids)
    refused(["ids.bin", "changed"], "train", tiny, "--resume", max_iters=2, **keys)


def test_a_run_resumes_on_the_same_tokens_stored_otherwise(tiny):
    run("train", tiny, max_iters=1)
    run("prepare", "text.txt", tokenizer="char", o="tokens")
    run("train", tiny, "--resume", max_iters=2, dataset="tokens")


def cut_short(file):
    os.truncate(file, 2000)


def rewritten(file):
    """One token, in place, with the size and the times as they were."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(3000)
        first = opened.read(1)[0]
        opened.seek(3000)
        opened.write(b"\1" if first == 0 else b"\0")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("harm", "word"), [(cut_short, "cut short"), (rewritten, "changed")])
def test_a_token_file_that_changes_stops_the_run(tiny, harm, word):
    run("prepare", "text.txt", tokenizer="char", o="tokens")
    file = Path("tokens/train.bin")
    whole = file.read_bytes()
    line = command_line(["train", tiny], {"dataset": "tokens", "max_iters": 10**6})
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        wait_for(process, Path("out/log.txt"), "iter 12:")
        harm(file)
        error = process.communicate()[1].decode().splitlines()[-1]
    assert process.returncode == 2
    assert "train.bin" in error and word in error
    file.write_bytes(whole)
    step = json.loads(Path("out/last/trainer.json").read_text())["step"]
    run("train", tiny, "--resume", dataset="tokens", max_iters=step + 1)


def test_a_run_keeps_its_tokens_when_prepare_replaces_them(tiny):
    run("prepare", "text.txt", tokenizer="byte", o="tokens")
    run("train", tiny, dataset="tokens", max_iters=60, out_dir="undisturbed")
    process = start("train", tiny, dataset="tokens", max_iters=60)
    wait_for(process, Path("out/log.txt"), "iter 0:")
    process.send_signal(signal.SIGSTOP)
    run("prepare", write("b.txt", "other"), "--overwrite", tokenizer="byte", o="tokens")
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 0
    assert weights("out") == weights("undisturbed")


def test_there_may_be_more_shards_than_descriptors(tiny):
    for i in range(99):
        write(f"shards/train_{i:03}.bin", struct.pack("<20H", *range(i + 1, i + 21)))
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
    assert sum(splits_of(run("train", tiny, dataset="shards", vocab_size=120, **limit))) == 1980


def test_two_prepares_cannot_share_a_folder():
    os.mkfifo("pipe")
    first = start("prepare", "pipe", tokenizer="byte", o="tokens")
    with open("pipe", "w") as pipe:  # It opens once the first is reading.
        keys = {"tokenizer": "byte", "o": "tokens"}
        refused(["tokens", "in use"], "prepare", write("b.txt", "second"), "--overwrite", **keys)
        pipe.write("first")
    assert first.wait() == 0
    assert bytes(stored_ids("tokens/train.bin")) == b"first"


def test_prepare_leaves_no_settings_of_an_earlier_tokenizer():
    shutil.copytree(WITH_BOS, "mine")
    write("mine/special_tokens_map.json", '{"eos_token": "<unk>"}')
    assert prepared(write("a.txt", "a"), tokenizer="mine")[-1] == 0
    assert prepared("a.txt", tokenizer=WITH_BOS)[-1] == 2
    assert not Path("prepared/special_tokens_map.json").exists()
