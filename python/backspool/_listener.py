"""What the library reports during a call: notes and progress to show, and metrics to hand on."""

import contextlib
import html
import importlib
import json
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from backspool._rewards import Rewards

Row = dict[str, Any]
Callback = Callable[[Row], object]


def _defused(text: str) -> str:
    """With an escape in place of each character that a terminal would obey."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # No reason to lose a run.
        sys.stderr.write(text)
        sys.stderr.flush()


class Lines:
    """Progress on a pipe: a plain line now and then."""

    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def show(self, label: str, share: float, figures: str) -> None:
        if time.monotonic() - self._shown_at >= 30:
            self._shown_at = time.monotonic()
            _write(f"{label}: {figures}\n")

    def make_way(self) -> None:
        """For a note."""

    def erase(self) -> None:
        pass


class TerminalBar(Lines):
    def show(self, label: str, share: float, figures: str) -> None:
        bar = f"{label} [{'=' * int(20 * share):20}] {figures}"
        _write(f"\r{bar[: shutil.get_terminal_size().columns - 1]}\033[K")

    def make_way(self) -> None:
        self.erase()

    def erase(self) -> None:
        _write("\r\033[K")


class NotebookBar(Lines):
    def __init__(self) -> None:
        self._output: Any = None

    def show(self, label: str, share: float, figures: str) -> None:
        display = importlib.import_module("IPython.display").display
        bar = f'{html.escape(label)} <progress value="{share:.3f}"></progress> {figures}'
        forms = {"text/html": bar, "text/plain": f"{label}: {figures}"}
        if self._output is None:
            self._output = display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)

    def erase(self) -> None:
        if self._output is not None:
            self._output.update({"text/html": "", "text/plain": ""}, raw=True)


def _new_bar() -> Lines:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return NotebookBar()
    return TerminalBar() if sys.stderr and sys.stderr.isatty() else Lines()


class Listener:
    """`seen` holds the notes that are not to be repeated, and gets the new ones."""

    def __init__(
        self,
        quiet: bool,
        on_step: Callback | None = None,
        on_evaluation: Callback | None = None,
        seen: set[str] | None = None,
        rewards: Rewards | None = None,
    ) -> None:
        self.rewards = rewards
        self._quiet, self._seen = quiet, seen
        self._on_step, self._on_evaluation = on_step, on_evaluation
        self._bar: Lines | None = None

    @staticmethod
    def stops_on_ctrl_c() -> bool:
        """A program's own handler runs at the next report instead, and decides by raising."""
        is_main = threading.current_thread() is threading.main_thread()
        return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def note(self, line: str) -> None:
        if self._quiet or line in (self._seen or ()):
            return
        if self._seen is not None:
            self._seen.add(line)
        self._make_way()
        _write(f"{_defused(line)}\n")

    def progress(
        self, label: str, unit: str, done: int, total: int, seconds: float, rate: float
    ) -> None:
        if self._quiet or seconds < 1:
            return
        figures = f"{done} {unit}, {rate:.1f}/s"
        if total > 0 and rate > 0:
            left = int(max(total - done, 0) / rate)
            clock = f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02}"
            figures = f"{done}/{total} {unit}, {rate:.1f}/s, {clock} left"
        self._bar = self._bar or _new_bar()
        self._bar.show(_defused(label), min(done / total, 1) if total > 0 else 0, figures)

    def end_progress(self) -> None:
        if self._bar:
            self._bar.erase()

    def step(self, row: str) -> None:
        self._hand_on(self._on_step, row)

    def evaluation(self, row: str) -> None:
        self._hand_on(self._on_evaluation, row)

    def _hand_on(self, callback: Callback | None, row: str) -> None:
        if callback is not None:
            self._make_way()  # It may print.
            callback(json.loads(row))

    def _make_way(self) -> None:
        if self._bar:
            self._bar.make_way()
