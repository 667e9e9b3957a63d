"""experiments/from_text.sh, at a small size."""

import json
import os
import subprocess
from pathlib import Path

from program import PROGRAM, ROOT, metrics, prose, run

SMALL = "--n_layer=1 --n_embd=32 --block_size=16 --batch_size=4 --vocab_size=280 --max_iters=30"


def script(*arguments):
    return subprocess.run(
        [ROOT / "experiments/from_text.sh", *arguments],
        env=os.environ | {"BACKSPOOL": str(PROGRAM)},
        capture_output=True,
        text=True,
    )


def test_a_folder_of_text_becomes_a_model_and_a_report():
    Path("my notes/old").mkdir(parents=True)
    for seed, name in enumerate(["a.txt", "old/b.md"]):
        Path("my notes", name).write_text(prose(1500, seed))
    result = script("my notes", "my model", *SMALL.split())
    assert result.returncode == 0, result.stderr
    made = {line[:11].strip(): Path(line[11:]) for line in result.stdout.splitlines()[-4:]}
    assert len(json.loads(made["tokenizer"].read_text())["model"]["vocab"]) == 280
    losses = metrics(made["model"].parent, "val_loss")
    assert losses[-1] < losses[0] - 1
    assert run("sample", m=made["model"], p="the").out.startswith("the")
    assert made["samples"].read_text().strip()
    assert "tokenizer bpe (280 tokens)" in made["report"].read_text()
    assert "skipped" in script("my notes", "--out_dir=my model", *SMALL.split()).stderr


def test_it_needs_a_folder():
    for arguments, words in [([], "usage"), (["--help"], "usage"), (["missing"], "missing")]:
        result = script(*arguments)
        assert result.returncode == 2
        assert words in result.stderr
