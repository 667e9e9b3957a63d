"""Writes docs/keys.md and the Python package's keyword types from the table of options.

It asks the program and the package in build/. With --check, it only says which file is out of date.
"""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
Option = dict[str, Any]

INTRODUCTION = """# Keys

<!-- scripts/write_keys.py writes this page from the table of options. -->

A key is written `lora_rank: 16` in a config, `--lora_rank=16` or `--lora-rank 16` on the command
line, and `lora_rank=16` in Python. A key that is true or false is true when it is named alone.
`backspool COMMAND --help` prints the same lists, and with `--json` it prints them for programs.
"""
# Each command's page, and the command whose keys it takes besides those that are listed for it.
COMMANDS = {
    "train": ("training.md", ""),
    "sweep": ("sweeps.md", "train"),
    "info": ("guides/memory.md", "train"),
    "sample": ("models.md#sampling", ""),
    "chat": ("serving.md#chat", "sample"),
    "serve": ("serving.md#serve", "sample"),
    "eval": ("models.md#evaluation", ""),
    "export": ("export.md", ""),
    "prepare": ("data.md#preparing-a-large-corpus", ""),
    "tokenize": ("models.md#tokenizers", ""),
    "bench": ("bench.md", "train"),
}


def options_of(command: str) -> list[Option]:
    lines = subprocess.check_output([ROOT / "build/backspool", command, "--help", "--json"])
    return [json.loads(line) for line in lines.splitlines()]


def row(option: Option) -> str:
    names = [option["name"], *option["aliases"]]
    keys = ", ".join(f"`-{name}`" if len(name) == 1 else f"`{name}`" for name in names)
    # A default that is no single value is described in the help, between brackets.
    described = re.search(r" \[([^]]*)\]($|;)", option["help"])
    meaning = option["help"].replace(described[0], described[2]) if described else option["help"]
    default = described[1] if described else option["default"] and f"`{option['default']}`"
    values = ", ".join(f"`{choice}`" for choice in option["choices"]) or option["type"]
    return f"| {keys} | {values} | {default} | {meaning} |\n".replace("<", "\\<")


def section(command: str) -> str:
    page, other = COMMANDS[command]
    options = options_of(command)
    shared = [option for option in options_of(other) if option in options] if other else []
    text = f"\n## `{command}`\n\n[This page]({page}) explains the command."
    if shared:
        groups = dict.fromkeys(o["heading"] for o in shared if o["heading"] != "Options")
        text += f" Besides the keys below, it takes those that [`{other}`](#{other}) has under "
        text += ", ".join(groups) + "."
    text += "\n"
    own = [o for o in options if o not in shared or o["heading"] == "Options"]
    for heading in sorted(dict.fromkeys(o["heading"] for o in own), key="Options".__ne__):
        text += f"\n| {heading} | Values | Default | Meaning |\n|---|---|---|---|\n"
        text += "".join(row(option) for option in own if option["heading"] == heading)
    return text


TYPES_INTRODUCTION = '''\
"""The keywords of each call, for type checkers. scripts/write_keys.py writes this file."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from backspool._settings import StrPath

Swept = Iterable[Any]
'''
TYPES = {"boolean": "bool", "integer": "int", "number": "float", "text": "StrPath"}
TYPES["list"] = "StrPath | Iterable[Any]"
# Python has other forms of these.
OWN_TYPES = {"json_schema": "StrPath | Mapping[str, Any] | type", "tools": TYPES["list"]}
OWN_TYPES |= {"chat_template_kwargs": "Mapping[str, Any]", "continue_final_message": "bool"}
ARGUMENTS = {"reward", "num_samples"}


def type_of(option: Option) -> str:
    if not option["choices"]:
        return OWN_TYPES.get(option["name"], TYPES[option["type"]])
    words = f"Literal[{', '.join(map(json.dumps, option['choices']))}]"
    return f"{words} | bool" if "true" in option["choices"] else words


def typed_dict(name: str, verb: str) -> str:
    table = importlib.import_module("backspool._core").keywords_of(verb, True)
    types = {
        key: type_of(option) + (" | Swept" if name == "Sweep" else "")
        for option in map(json.loads, table.splitlines())
        for key in (option["name"], *option["aliases"])
        if key not in ARGUMENTS
    }
    if verb == "generate":
        types |= OWN_TYPES
    fields = "".join(f"    {key}: {kind} | None\n" for key, kind in types.items())
    return f"\n\nclass {name}Keys(TypedDict, total=False):\n{fields}"


def types_file() -> str:
    sys.path.insert(0, str(ROOT / "build/python"))
    verbs = {"Train": "train", "Sweep": "train", "Load": "load", "Generate": "generate"}
    verbs |= {"Evaluate": "evaluate", "Export": "export"}
    text = TYPES_INTRODUCTION + "".join(typed_dict(*pair) for pair in verbs.items())
    formatter = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.check_output(formatter, input=text, text=True, cwd=ROOT)


def main() -> None:
    page = INTRODUCTION + "".join(map(section, COMMANDS))
    for name, text in {"docs/keys.md": page, "python/backspool/_keys.py": types_file()}.items():
        if "--check" not in sys.argv:
            (ROOT / name).write_text(text)
        elif (ROOT / name).read_text() != text:
            sys.exit(f"{name} is out of date; run scripts/write_keys.py")


if __name__ == "__main__":
    main()
