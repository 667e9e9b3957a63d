"""The commands and Python of the README and of two pages, run as written but at a small size."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from program import PROGRAM, ROOT, prose, run, shared
from serving import Server

pytest.importorskip("transformers")
SMALL = {
    "train": {"block_size": 192, "batch_size": 1, "eval_iters": 1},
    "sample": {"max_new_tokens": 8},
    "chat": {"max_new_tokens": 8},
    "serve": {"max_new_tokens": 8},
    "eval": {"limit": 50},
}


def steps_of(page):
    """Each shell command, and each block of Python."""
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S):
        lines = [text] if language == "python" else re.sub(r"\|\n", "|", text).splitlines()
        yield from ((language, line) for line in lines)


class Reader(contextlib.ExitStack):
    """Follows a page in the current folder."""

    url = None

    def backspool(self, words):
        keys = dict(SMALL.get(words[0], {}))
        if "configs/shakespeare_char_cpu.yaml" in words:
            keys |= {"dataset": "text.txt", "max_iters": 2}
        if words[0] != "serve":
            return run(*words, input=b"Hi\n", **keys)
        (flag, model) = words[1:]
        assert flag == "-m"
        self.url = self.enter_context(Server(model, **keys)).url

    def follow(self, language, text):
        words = shlex.split(text, comments=True) if language == "sh" else [None]
        if language == "python":
            path = {"PYTHONPATH": str(PROGRAM.parent / "python")}
            assert subprocess.check_output([sys.executable, "-c", text], env=os.environ | path)
        elif words[0] == "backspool":
            self.backspool(words[1:])
        elif "127.0.0.1:8000" in text:
            reply = subprocess.check_output(
                [word.replace("http://127.0.0.1:8000", self.url) for word in words]
            )
            assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"
        elif "grade-school-math" in text:  # Tests download nothing but models.
            rows = shared("chat/gsm8k_train.jsonl").read_text().splitlines(keepends=True)
            Path(words[-1]).write_text("".join(sorted(rows[:200], key=len)[:10]))
        else:
            assert words[0] == "make", f"no test runs {text}"


@pytest.mark.parametrize("page", ["README.md", "docs/fine-tuning.md", "docs/serving.md"])
def test_a_page_runs(page):
    if page == "README.md" and not (PROGRAM.parent / "python").exists():
        pytest.skip("this build has no Python package")
    Path("configs").symlink_to(ROOT / "configs")
    Path("text.txt").write_text(prose(3000) + "ROMEO:")
    turns = [[("user", f"What is {n} + 1?"), ("assistant", f"{n + 1}")] for n in range(10)]
    chats = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    with Reader() as reader:
        for step in steps_of(page):
            reader.follow(*step)
