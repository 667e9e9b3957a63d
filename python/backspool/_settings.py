"""Keywords as the library's table of settings reads them, and that table in docstrings."""

import inspect
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from backspool import _core
from backspool._datasets import is_list, to_json
from backspool._errors import InputError

StrPath = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])

_VERBS = ("train", "load", "generate", "evaluate", "export")
_ARGUMENTS = {"help": "help()", "m": "the model argument", "o": "out"}


def text_of(key: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
    elif hasattr(value, "__float__"):
        text = format(value)  # NumPy's and PyTorch's scalars too.
    else:
        raise InputError(f"{key} is a {type(value).__name__}; give text, a path or a number")
    if "\0" in text and key not in ("stop", "system", "sample_prompt"):
        raise InputError(f"{key} has a NUL character; remove it")
    return text


def keywords(settings: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """None is as if the keyword were not given."""
    result = []
    for key, value in settings.items():
        if value is None:
            continue
        if key == "json_schema" and hasattr(value, "model_json_schema"):  # A class of pydantic's.
            value = value.model_json_schema()
        if key in ("json_schema", "tools") and isinstance(value, Mapping | list):
            value = to_json(value, key)
        if not is_list(value):
            value = [value]
        elif hasattr(value, "keys"):
            raise InputError(f"{key} is a {type(value).__name__}; give a list of its items or rows")
        result.append((key, [text_of(key, item) for item in value]))
    return result


def in_keywords(message: str) -> str:
    """With a keyword in place of each of our flags. What the message quotes stays as it is."""
    tables = "".join(_core.keywords_of(verb, True) for verb in _VERBS)
    rows = [json.loads(line) for line in tables.splitlines()]
    options = {alias: row for row in rows for alias in row["aliases"]}
    options |= {row["name"]: row for row in rows}

    def keyword(found: re.Match[str]) -> str:
        name, word = (found["flag"] or "").replace("-", "_"), found["word"] or ""
        if name in _ARGUMENTS:
            return _ARGUMENTS[name] + word
        if name not in options:
            return found[0]
        option = options[name]
        if word[1:] in option["choices"] or word.startswith("="):
            return f"{option['name']}={word[1:]!r}"
        is_flag = option["type"] == "boolean" or "true" in option["choices"]
        return f"{option['name']}{'=True' if is_flag else ''}{word}"

    quoted = r"(?<!\w)'[^']*'"
    flag = r"(?<= )(?:--|-(?=[mo]\b))(?P<flag>[a-z][a-z_-]*)(?P<word>=\S+| \w+)?"
    return re.sub(f"{quoted}|{flag}", keyword, message)


def with_keywords_of(verb: str) -> Callable[[Function], Function]:
    def document(function: Function) -> Function:
        function.__doc__ = f"{inspect.getdoc(function) or ''}\n\n{_core.keywords_of(verb, False)}"
        return function

    return document
