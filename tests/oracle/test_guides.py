"""The commands in the README and the guides, as they are written, on tiny models and data."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
from llama_cpp import SERVER
from ollama import OLLAMA, Ollama
from program import PROGRAM, ROOT, prose

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
HUB_MODEL = r"(HuggingFaceTB|ibm-granite|Qwen)/[\w.-]+"
# Each stands in for a program. `backspool` is the real one, with runs of a single update.
STAND_INS = {
    "backspool": """
        case $1 in train|sweep) set -- "$@" --max_iters=1 --eval_iters=1 --device=cpu ;; esac
        case $* in *shakespeare*) set -- "$@" --dataset="$DATA/input.txt" ;; esac
        case $* in *out/larger*) set -- "$@" --batch_size=1 --block_size=8 ;; esac
        exec "$PROGRAM" "$@" """,
    "curl": """
        for url; do case $url in https://*) exec cat "$DATA/${url##*/}" ;; esac; done
        PATH=${PATH#*:} exec curl --noproxy '*' "$@" """,
    "hf": """[ "$1" = auth ] || ls "$3"/*.safetensors""",
    # .ci/run itself builds, installs and tests.
    "make": "",
    "pip": "",
}
# A guide is skipped if it has one of these words, and the machine lacks what that takes.
NEEDS = {
    "llama-cli": SERVER,
    "ollama create": OLLAMA,
    "mpirun -n 2": shutil.which("mpirun") and (PROGRAM.parent / "libbackspool_mpi.so").exists(),
    "response_format=": (PROGRAM.parent / "libbackspool_grammar.so").exists(),
    "import backspool": any(PROGRAM.parent.glob("python/backspool/_core*.so")),
}


@pytest.fixture(scope="module")
def follow(agent_model, tmp_path_factory):
    pytest.importorskip("transformers")
    pytest.importorskip("openai")
    data = tmp_path_factory.mktemp("stand_ins")
    (data / "input.txt").write_text(prose(6000))
    sums = [{"question": f"{n} + 1?", "answer": f"So #### {n + 1}"} for n in range(40)]
    (data / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums))
    for name, script in STAND_INS.items():
        (data / name).write_text(f"#!/bin/sh\n{script}\n")
        (data / name).chmod(0o755)
    folders = [data, Path(sys.executable).parent, os.environ["PATH"]]
    folders += [Path(program).parent for program in (SERVER, OLLAMA) if program]
    env = os.environ | {
        "PATH": ":".join(map(str, folders)),
        "PYTHONPATH": PROGRAM.parent / "python",
    }
    env |= {"DATA": data, "PROGRAM": PROGRAM, "OMP_NUM_THREADS": "1", "NO_PROXY": "127.0.0.1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env |= {"OMPI_MCA_rmaps_base_oversubscribe": "1"}

    def follow(page, folder):
        script = "".join(
            code if language == "sh" else f"python3 - <<'PYTHON'\n{code}PYTHON\n"
            for language, code in re.findall(
                r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S
            )
        )
        if missing := [word for word, found in NEEDS.items() if word in script and not found]:
            pytest.skip(f"this machine cannot run {missing[0]}")
        with socket.create_server(("127.0.0.1", 0)) as free:
            script = re.sub(r"\b8000\b", str(free.getsockname()[1]), script)
        script = re.sub(HUB_MODEL, str(agent_model), script).replace("range(640)", "range(20)")
        with Ollama(folder) if "ollama create" in script else nullcontext() as ollama:
            own = {"OLLAMA_HOST": ollama.env["OLLAMA_HOST"], "HOME": folder} if ollama else {}
            with (folder / "guide.log").open("w+", errors="replace") as log:
                shell = subprocess.Popen(
                    ["bash", "-ex", "-c", script],
                    cwd=folder,
                    env=env | own,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                try:
                    assert shell.wait(timeout=900) == 0, log.seek(0) or log.read()[-3000:]
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(shell.pid, signal.SIGKILL)

    return follow


@pytest.fixture(scope="module")
def tuned(follow, tmp_path_factory):
    """Several guides go on from where that of fine-tuning ends."""
    folder = tmp_path_factory.mktemp("tuned")
    follow(ROOT / "docs/guides/fine-tune.md", folder)
    return folder


@pytest.mark.parametrize("page", [ROOT / "README.md", *GUIDES], ids=lambda page: page.stem)
def test_its_commands_run(page, follow, tuned, tmp_path):
    if page.stem == "fine-tune":
        assert (tuned / "maths_model/model.safetensors").exists()
        assert (tuned / "out/rates/report.html").exists()
        return
    if "from the [fine-tuning guide]" in page.read_text():
        shutil.copytree(tuned, tmp_path, dirs_exist_ok=True)
    follow(page, tmp_path)


def test_the_script_goes_from_text_to_a_served_model(tmp_path):
    words = [f"{a}{b}{c}ly" for a in "bcdfg" for b in "aeiou" for c in "nt"]
    sentences = (f"They {words[n % 50]} went {words[n * 7 % 47]} home." for n in range(400))
    Path("text.txt").write_text(" ".join(sentences))
    script = [sys.executable, ROOT / "experiments/end_to_end.py", "text.txt"]
    keys = ["--max_iters=1", "--eval_iters=1", "--device=cpu"]
    subprocess.run([*script, *keys], env=os.environ | {"BACKSPOOL": PROGRAM}, check=True)
    report = Path("out/end_to_end/report.md").read_text()
    assert [line.split()[1] for line in report.splitlines()[4:7]] == ["pretrain", "chat", "grpo"]
    assert report.count("Write a sentence with the word") == 8


def test_the_scripts_reward_is_not_won_by_repeating_the_word():
    rewards = {
        "They went into the garden.": "1",
        "They went into the garden": "0",
        "They went into the house.": "0",
        "Garden.": "0",
        "Garden garden garden garden.": "0",
        "Garden gate garden gate with garden.": "0",
    }
    lines = "".join(json.dumps({"word": "garden", "completion": reply}) + "\n" for reply in rewards)
    script = [sys.executable, ROOT / "experiments/end_to_end.py", "--give-rewards"]
    assert subprocess.check_output(script, input=lines, text=True).split() == [*rewards.values()]
