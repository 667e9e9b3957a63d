"""Training, sweeping, scoring and exporting."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backspool import _core
from backspool._datasets import lists_as_files
from backspool._listener import Callback, Listener, Row
from backspool._model import Model
from backspool._rewards import Reward, rewarding
from backspool._settings import StrPath, keywords, text_of, with_keywords_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from backspool._keys import EvaluateKeys, ExportKeys, SweepKeys, TrainKeys


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its `out_dir` as a path, and a notebook shows its loss plot."""

    out_dir: str
    step: int
    best_val_loss: float
    """NaN if nothing was validated."""
    seconds: float
    metrics: list[Row] = field(repr=False)
    """The rows of metrics.jsonl."""
    _plot: str | None = field(repr=False)
    _folder: Path = field(repr=False)

    def __fspath__(self) -> str:
        return str(self._folder)

    def _repr_svg_(self) -> str | None:
        return self._plot


def _read(file: Path) -> str:
    """A run goes on even if its folder is moved."""
    return file.read_text("utf-8") if file.exists() else ""


def _lists_in_out_dir(file: str, settings: dict[str, Any]) -> AbstractContextManager[None]:
    out_dir = _core.out_dir_of(file, keywords({"out_dir": settings.get("out_dir")}))
    return lists_as_files(settings, Path(os.fsdecode(out_dir)))


@with_keywords_of("train")
def train(
    config: StrPath | None = None,
    *,
    reward: Reward = None,
    on_step: Callback | None = None,
    on_evaluation: Callback | None = None,
    quiet: bool = False,
    **keys: Unpack[TrainKeys],
) -> Run:
    """Trains a model, from scratch or further. Keywords override the YAML file `config`.

    `dataset` and `val_dataset` may also be lists of texts or of records. The callbacks get each row
    of metrics.jsonl as it is written. Ctrl-C, or an exception in a callback, is raised once the run
    is saved, and `resume=True` then goes on from there. `quiet` hides notes and progress.
    `reward` may also be a function, or a list of them, which are called as trl calls them.
    """
    settings = dict(keys)
    file = "" if config is None else text_of("config", config)
    with rewarding(reward, settings) as rewards, _lists_in_out_dir(file, settings):
        listener = Listener(quiet, on_step, on_evaluation, rewards=rewards)
        name, step, best_val_loss, seconds = _core.train(file, keywords(settings), listener)
    out_dir = os.fsdecode(name)
    folder = Path(out_dir).expanduser().absolute()
    metrics = [json.loads(line) for line in _read(folder / "metrics.jsonl").splitlines()]
    plot = _read(folder / "loss.svg") or None
    return Run(out_dir, step, best_val_loss, seconds, metrics, plot, folder)


def _cell(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text or None


@with_keywords_of("train")
def sweep(
    config: StrPath,
    *,
    reward: Reward = None,
    on_step: Callback | None = None,
    on_evaluation: Callback | None = None,
    quiet: bool = False,
    **keys: Unpack[SweepKeys],
) -> list[Row]:
    """Trains every combination in the file's `sweep` map, and returns the rows of results.csv.

    A list replaces the values of a swept key. After a stop, the same call goes on from there. The
    rest is as in `train`.
    """
    settings = dict(keys)
    file = text_of("config", config)
    with rewarding(reward, settings) as rewards, _lists_in_out_dir(file, settings):
        listener = Listener(quiet, on_step, on_evaluation, rewards=rewards)
        names, *rows = _core.sweep(file, keywords(settings), listener)
    return [dict(zip(names, map(_cell, row), strict=True)) for row in rows]


@with_keywords_of("evaluate")
def evaluate(
    model: Model | StrPath,
    *,
    reward: Reward = None,
    quiet: bool = False,
    **keys: Unpack[EvaluateKeys],
) -> dict[str, float]:
    """Scores a model on text, conversations or a task. `data` may be a list, as in `train`.

    A model that is named is loaded for this alone, by default in float32. One that is already
    loaded takes no settings for the device.
    """
    settings = dict(keys)
    with (
        rewarding(reward, settings) as rewards,
        tempfile.TemporaryDirectory() as scratch,
        lists_as_files(settings, Path(scratch)),
    ):
        if isinstance(model, Model):
            listener = Listener(quiet or model._quiet, rewards=rewards)
            return model._core.evaluate(keywords(settings), listener)
        listener = Listener(quiet, rewards=rewards)
        return _core.evaluate(text_of("model", model), keywords(settings), listener)


@with_keywords_of("export")
def export(
    model: Model | StrPath, out: StrPath, *, quiet: bool = False, **keys: Unpack[ExportKeys]
) -> None:
    """Writes a plain model folder, or a GGUF file if `out` ends in .gguf, with any adapter merged.

    A loaded model is read again from its files, which must not have changed.
    """
    arguments = text_of("out", out), keywords(keys), Listener(quiet)
    if isinstance(model, Model):
        model._core.export(*arguments)
    else:
        _core.export(text_of("model", model), *arguments)
