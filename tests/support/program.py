"""Runs the `backspool` program as a user would."""

import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("BACKSPOOL", ROOT / "build/backspool")).resolve()
MODELS = ROOT / "tests/fixtures/models"
FAMILIES = sorted(folder.name for folder in MODELS.iterdir())


def command_line(arguments, keys):
    options = [f"--{key}={value}" for key, value in keys.items()]
    return [str(PROGRAM), *map(str, arguments), *options]


def attempt(*arguments, env=None, input=b"", prefix=(), preexec_fn=None, **keys):
    result = subprocess.run(
        [*prefix, *command_line(arguments, keys)],
        input=input,
        capture_output=True,
        env=os.environ | (env or {}),
        preexec_fn=preexec_fn,
        timeout=900,
    )
    result.out, result.err = result.stdout.decode(errors="replace"), result.stderr.decode()
    return result


def run(*arguments, **keys):
    result = attempt(*arguments, **keys)
    assert result.returncode == 0, result.err
    return result


def rows(*arguments, **keys):
    """The objects that a command prints with --json."""
    return [json.loads(line) for line in run(*arguments, "--json", **keys).stdout.splitlines()]


def row(*arguments, **keys):
    (only,) = rows(*arguments, **keys)
    return only


def refused(words, *arguments, status=2, **keys):
    """Checks that the command ends with one line of error that has each of `words`."""
    result = attempt(*arguments, **keys)
    assert result.returncode == status, result.err
    errors = [line for line in result.err.splitlines() if line.startswith("backspool: ")]
    assert len(errors) == 1, result.err
    for word in [words] if isinstance(words, str) else words:
        assert word in errors[0], errors[0]


def start(*arguments, prefix=(), env=None, stderr=subprocess.DEVNULL, **keys):
    return subprocess.Popen(
        [*prefix, *command_line(arguments, keys)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env=os.environ | (env or {}),
        start_new_session=True,
    )


def wait_for(process, file, text):
    """Blocks until the running program has written `text` to `file`."""
    while not (file.exists() and text in file.read_text()):
        assert process.poll() is None, f"it ended before writing {text!r}"
        time.sleep(0.002)


def metrics(out_dir, key):
    lines = map(json.loads, (Path(out_dir) / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def weights(out_dir):
    return (Path(out_dir) / "last/model.safetensors").read_bytes()


def prose(words, seed=0):
    """Made-up text that a small model can learn something from."""
    generator = random.Random(seed)
    vocabulary = [
        "the",
        "a",
        "cat",
        "dog",
        "sat",
        "ran",
        "on",
        "under",
        "café",
        "mat",
        "tree,",
        "and",
        "then",
        "slept.\n",
    ]
    return " ".join(generator.choice(vocabulary) for _ in range(words))


def shared(name):
    """A file of public data. The test is skipped without it."""
    if not os.environ.get("BACKSPOOL_TEST_DATA"):
        pytest.skip("BACKSPOOL_TEST_DATA is not set")
    return Path(os.environ["BACKSPOOL_TEST_DATA"]) / name


def mpirun(ranks):
    """What goes before a command to run it on that many ranks, on however few cores."""
    options = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
    options += " --mca pml ob1 --mca btl self,vader --mca odls_base_sigkill_timeout 0"
    options += " -x LSAN_OPTIONS=detect_leaks=0"  # Open MPI has leaks of its own.
    return ["mpirun", "-n", str(ranks), *options.split()]


def stand_in_cards(ages):
    """An environment with imitations of NVIDIA's cards and of NCCL. An `o` is an old card."""
    return {"BACKSPOOL_PLUGINS": str(PROGRAM.parent / "stand_ins"), "STAND_IN_CARDS": ages}


BACKENDS = {backend["backend"]: backend for backend in rows("info")}
DEVICES = [name for name, backend in BACKENDS.items() if backend["devices"]]
NEEDS_GRAMMAR = pytest.mark.skipif(
    not (PROGRAM.parent / "libbackspool_grammar.so").exists(), reason="this build has no XGrammar"
)
HAS_MPI = shutil.which("mpirun") and BACKENDS["mpi"]["available"]
