"""Reward functions, which are called as trl calls them."""

import contextlib
import json
import math
import signal
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from backspool._errors import Error, InputError

RewardFunction = Callable[..., Iterable[Any]]
Reward = str | RewardFunction | Sequence[str] | Sequence[RewardFunction] | None
# A record and its prompt in JSON, and a reply's text and ids.
Reply = tuple[str, str, str, list[int]]


class _Late(BaseException):
    """It passes a function's own `except Exception`."""


class _BadNumbers(Exception):
    pass


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted. SIGALRM is left to the functions."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise _Late

    before = signal.signal(signal.SIGRTMAX, expire)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGRTMAX))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGRTMAX, before)


def _keywords_for(replies: list[Reply]) -> dict[str, list[Any]]:
    records = [json.loads(record) for record, *_ in replies]
    prompts = [json.loads(prompt) for _, prompt, *_ in replies]
    names = {name for record in records for name in record} - {"prompt", "completion"}
    completions = [
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, (*_, text, _) in zip(prompts, replies, strict=True)
    ]
    return {name: [record.get(name) for record in records] for name in sorted(names)} | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(ids) for *_, ids in replies],
    }


def _numbers_in(given: object, count: int) -> list[float | None]:
    if not isinstance(given, Iterable) or isinstance(given, Mapping | Set | str | bytes):
        raise _BadNumbers(f"gave a {type(given).__name__}, not a list of numbers")
    items = list(given)
    if len(items) != count:
        raise _BadNumbers(f"gave {len(items)} number{'s' * (len(items) != 1)} for {count} replies")
    for place, item in enumerate(items):
        if item is not None and not (hasattr(item, "__float__") and math.isfinite(item)):
            raise _BadNumbers(f"gave {item!r:.80} for reply {place + 1}")
    return [None if item is None else float(item) for item in items]


def _totals(replies: list[Reply], columns: list[list[float | None]]) -> list[float]:
    """A reply on which all functions abstain gets its group's mean, and so has no advantage."""
    totals: dict[int, float] = {}
    groups: dict[str, list[float]] = {}
    for place, row in enumerate(zip(*columns, strict=True)):
        if given := [number for number in row if number is not None]:
            totals[place] = sum(given)
            groups.setdefault(replies[place][0], []).append(sum(given))
    means = {record: statistics.mean(group) for record, group in groups.items()}
    overall = statistics.mean(totals.values()) if totals else 0.0
    return [totals.get(place, means.get(reply[0], overall)) for place, reply in enumerate(replies)]


class Rewards:
    def __init__(self, functions: list[RewardFunction]) -> None:
        self._functions = functions
        self.cause: Exception | None = None

    def __call__(self, replies: list[Reply], timeout: float) -> list[float] | str:
        """The sum for each reply, or why there is none."""
        columns = []
        for function in self._functions:
            name = getattr(function, "__name__", type(function).__name__)
            try:
                with _deadline(timeout):
                    columns.append(_numbers_in(function(**_keywords_for(replies)), len(replies)))
            except _Late:
                return f"{name} took longer than the reward_timeout of {timeout:g} s"
            except _BadNumbers as fault:
                return f"{name} {fault}"
            except Exception as error:
                self.cause = error
                return f"{name} raised {error!r:.200}"
        return _totals(replies, columns)


@contextlib.contextmanager
def rewarding(reward: Reward, settings: dict[str, Any]) -> Iterator[Rewards | None]:
    """Adds the key `reward` to the settings. A function's exception is the cause of any Error."""
    items: list[Any] = list(reward) if isinstance(reward, list | tuple) else [reward]
    if not any(map(callable, items)):
        settings["reward"] = reward
        yield None
        return
    if not all(map(callable, items)):
        raise InputError("reward has both names and functions; give one name, or only functions")
    settings["reward"] = "function"
    rewards = Rewards(items)
    try:
        yield rewards
    except Error as error:
        raise error from rewards.cause
