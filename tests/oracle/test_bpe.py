"""`tokenizer: bpe`, against Hugging Face's trainer."""

import json
import math
import os
import random
from pathlib import Path

import pytest
from program import HAS_MPI, metrics, mpirun, prose, refused, row, run, shared, weights

tokenizers = pytest.importorskip("tokenizers")
END = "<|endoftext|>"
BPE = {"tokenizer": "bpe", "vocab_size": 280}


def their_merges(documents, size):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([part for d in documents for part in d.split(END)], trainer)
    return [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


def merges_in(folder):
    return json.loads(Path(folder, "tokenizer.json").read_text())["model"]["merges"]


def write_records(name, documents):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


@pytest.mark.parametrize("seed", range(6))
def test_merges_are_hugging_faces_on_any_text(seed):
    generator = random.Random(seed)
    pieces = generator.sample([*"aab c'1.\n\té中🙂\0", "aaa", "  ", "'s", END], 4 + 2 * seed)
    documents = ["".join(generator.choices(pieces, k=generator.randrange(400))) for _ in range(30)]
    write_records("d.jsonl", documents)
    size = generator.choice([300, 600, 100_000])
    run("prepare", "d.jsonl", tokenizer="bpe", vocab_size=size, o="tokens")
    assert merges_in("tokens") == their_merges(documents, size)


@pytest.mark.parametrize("name", ["tinystories_2MiB.txt", "wikitext2_valid.txt"])
def test_real_text_gives_the_same_merges_on_any_number_of_threads(name):
    file = shared(f"text/{name}")
    expected = their_merges([file.read_text()], 4096)
    for threads in (1, 3):
        run("prepare", file, tokenizer="bpe", vocab_size=4096, o=f"t{threads}", threads=threads)
        assert merges_in(f"t{threads}") == expected


def test_transformers_loads_the_run_with_its_eos(tiny):
    hf = pytest.importorskip("transformers")
    run("train", tiny, **BPE)
    theirs = hf.AutoTokenizer.from_pretrained("out/best")
    config = hf.AutoConfig.from_pretrained("out/best")
    assert (len(theirs), theirs.eos_token, theirs.eos_token_id) == (280, END, 279)
    assert (config.vocab_size, config.eos_token_id) == (280, 279)
    text = f"the café , 中\0{END} slept"
    ids = row("tokenize", "-m", "out", input=text.encode())["ids"]
    assert theirs(text)["input_ids"] == ids
    assert theirs.decode(ids) == text


def test_validation_text_is_not_learnt_from(tiny):
    kept = [prose(900, seed=1), prose(300, seed=2)]
    for name, text in zip("ab", kept, strict=True):
        Path(f"{name}.txt").write_bytes(text.encode() + b"z" * len(text.encode()))
    run("train", tiny, dataset="a.txt,b.txt", val_fraction=0.5, max_iters=1, **BPE)
    assert merges_in("out/best") == their_merges(kept, 280)
    run("train", tiny, "--overwrite", val_dataset="b.txt", max_iters=1, **BPE)
    assert merges_in("out/best") == their_merges([Path("text.txt").read_text()], 280)


def test_a_run_keeps_its_tokenizer(tiny):
    run("train", tiny, out_dir="whole", **BPE)
    run("train", tiny, max_iters=10, lr_decay_iters=20, warmup_iters=2, **BPE)
    assert "learnt" not in run("train", tiny, "--resume", **BPE).err
    assert weights("out") == weights("whole")
    run("train", "whole/config.yaml", out_dir="again")
    assert weights("again") == weights("whole")
    Path("other.txt").write_text(prose(999).upper())
    run("train", tiny, init_from="out", out_dir="further", dataset="other.txt", **BPE)
    assert merges_in("further/best") == merges_in("whole/best")
    assert "learnt" not in run("info", tiny, tokenizer="bpe", vocab_size=280).err


@pytest.mark.skipif(not HAS_MPI, reason="no MPI")
def test_every_rank_learns_the_same(tiny):
    run("train", tiny, out_dir="alone", **BPE)
    run("train", tiny, prefix=mpirun(2), **BPE)
    assert metrics("out", "loss") == pytest.approx(metrics("alone", "loss"), abs=1e-3)


def test_a_text_with_few_words_gives_a_smaller_tokenizer(tiny):
    size = 257 + len(their_merges([Path("text.txt").read_text()], 999))
    assert f"could be {size}" in run("train", tiny, tokenizer="bpe", vocab_size=999).err
    run("sample", m="out", temperature=9)


def test_eos_counts_as_its_text_only_where_it_was_typed(tiny):
    documents = [prose(5, seed) for seed in range(20)]
    write_records("d.jsonl", documents)
    Path("d.txt").write_text(typed := END.join(documents) + END)
    run("train", tiny, max_iters=1, **BPE)
    for data, text in [("d.jsonl", "\n".join(documents) + "\n"), ("d.txt", typed)]:
        scores = row("eval", m="out", data=data, add_bos=data == "d.txt")
        size = scores["loss"] * scores["tokens"] / math.log(2) / scores["bits_per_byte"]
        unscored = len(text.encode()) - round(size)
        assert unscored == 0 if data == "d.txt" else 0 < unscored <= len(text.split()[0].encode())
    run("train", tiny, out_dir="a", max_iters=1, val_dataset="text.txt")
    run("train", tiny, out_dir="b", max_iters=1, val_dataset="text.txt", **BPE)
    assert "compare bits_per_byte" in run("eval", "-m", "a", "-m", "b").err


def test_what_cannot_be_learnt_is_refused(tiny):
    refused("needs vocab_size", "train", tiny, tokenizer="bpe")
    refused("needs 257", "train", tiny, tokenizer="bpe", vocab_size=256)
    refused("is for the bpe", "prepare", "text.txt", tokenizer="byte", vocab_size=300, o="tokens")
    run("prepare", "text.txt", tokenizer="byte", o="tokens")
    refused("holds tokens", "train", tiny, dataset="tokens", **BPE)
    os.mkfifo("pipe.txt")
    refused("is a pipe", "train", tiny, dataset="pipe.txt", **BPE)
    Path("empty.txt").touch()
    refused("no text", "prepare", "empty.txt", o="none", **BPE)
    run("train", tiny, max_iters=1)
    refused("has another", "train", tiny, init_from="out", out_dir="next", tokenizer="bpe")
