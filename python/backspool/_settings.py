"""Keywords as the library's table of settings reads them, and that table in docstrings."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from backspool import _core
from backspool._datasets import names_for, to_json
from backspool._errors import InputError

StrPath = str | os.PathLike[str]
Setting = StrPath | float | Iterable[Any] | type | None
Function = TypeVar("Function", bound=Callable[..., Any])

_DATA_KEYS = ("dataset", "val_dataset", "data")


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


def _is_list(value: object) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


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
        if not _is_list(value):
            value = [value]
        elif hasattr(value, "keys"):
            raise InputError(f"{key} is a {type(value).__name__}; give a list of its items or rows")
        elif key in _DATA_KEYS:
            value = names_for(key, list(value))
        result.append((key, [text_of(key, item) for item in value]))
    return result


def with_keywords_of(verb: str) -> Callable[[Function], Function]:
    def document(function: Function) -> Function:
        function.__doc__ = f"{inspect.getdoc(function) or ''}\n\n{_core.keywords_of(verb)}"
        return function

    return document
