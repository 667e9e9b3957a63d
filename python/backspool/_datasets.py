"""Lists as datasets. Their content becomes a file, so that a run can resume and be scored later."""

import glob
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backspool._errors import InputError

_DATA_FILE = re.compile(r"(?i).{1,255}\.(txt|md|jsonl?|[ct]sv|parquet|bin|gz|bz2|xz|zst)")


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__} is not text, a number, a list or a dict")


def to_json(value: object, place: str) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: {error}") from None


def _is_name(item: object) -> bool:
    """A name that is mistyped should be reported as missing, not learnt as a text."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if re.fullmatch(r"\S*(/\S*|\.[A-Za-z]\w{1,7})", item) or _DATA_FILE.fullmatch(item):
        return True
    if "\0" in item or "\n" in item or len(item) > 4096:
        return False
    path = os.path.expanduser(item)
    return os.path.lexists(path) or ("*" in path and any(glob.iglob(path)))


def names_for(key: str, items: list[Any]) -> list[Any]:
    """The items if all are names, and otherwise a file that holds them, named by its content."""
    if all(map(_is_name, items)):
        return items
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = cache / "backspool" / "datasets"
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "draft")
        with draft.open("wb") as file:
            for index, item in enumerate(items):
                place = f"{key}[{index}]"
                if not isinstance(item, str | Mapping):
                    raise InputError(
                        f"{place} is a {type(item).__name__}; give only texts and dicts, or only "
                        'paths, and a conversation as {"messages": [...]}'
                    )
                # One to a line, so that a refusal's line is the item's number.
                line = f"{',' if index else '['}{to_json(item, place)}\n".encode()
                digest.update(line)
                file.write(line)
            file.write(b"]\n")
            file.flush()
            os.fsync(file.fileno())
        return [draft.replace(folder / f"{digest.hexdigest()[:32]}.json")]
