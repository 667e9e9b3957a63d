"""Lists as datasets. Their content becomes a file, so that a run can resume and be scored later."""

import contextlib
import glob
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from backspool._errors import InputError

_DATA_KEYS = ("dataset", "val_dataset", "data")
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


def _write(key: str, items: list[Any], folder: Path) -> Path:
    """The file is named by its content."""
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
        return draft.replace(folder / f"{digest.hexdigest()[:32]}.json")


def is_list(value: object) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def _remove_unused(files: set[Path], out_dir: Path) -> None:
    """A sweep's runs lie one folder deeper."""
    patterns = ("config.yaml", "*/config.yaml", "*/trainer.json", "*/*/trainer.json")
    records = b"".join(file.read_bytes() for pattern in patterns for file in out_dir.glob(pattern))
    for file in files:
        if file.name.encode() not in records:
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def lists_as_files(settings: dict[str, Any], out_dir: Path) -> Iterator[None]:
    """Replaces each list of texts or records in `settings` with a file in `out_dir`/datasets.

    A file stays there for as long as a config or a checkpoint in `out_dir` names it.
    """
    folder = out_dir.absolute() / "datasets"
    pattern = "[0-9a-f]" * 32 + ".json"
    earlier = set(folder.glob(pattern))
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    candidates = set()
    try:
        for key, value in settings.items():
            if key not in _DATA_KEYS or not is_list(value) or hasattr(value, "keys"):
                continue
            settings[key] = items = list(value)
            if not all(map(_is_name, items)):
                folder.mkdir(parents=True, exist_ok=True)
                settings[key] = _write(key, items, folder)
                candidates |= {settings[key]} - earlier
        yield
        candidates |= earlier  # Not after a refusal, since another run may then be starting there.
    finally:
        _remove_unused(candidates, folder.parent)
        for path in new_folders:
            with contextlib.suppress(OSError):
                path.rmdir()
