"""Loading a model, and what it can then do."""

from __future__ import annotations

import json
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from backspool import _core
from backspool._datasets import to_json
from backspool._errors import InputError
from backspool._listener import Listener
from backspool._settings import StrPath, keywords, text_of, with_keywords_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

    from backspool._keys import GenerateKeys, LoadKeys

Ids = Iterable[SupportsIndex]
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Completion:
    """One sample. Its text has neither the prompt nor a stop token or string."""

    text: str
    ids: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    """Of each of `ids`, at temperature 1."""
    finish_reason: str
    """`stop` at a stop token or string, `tool_calls` if it then has any, or else `length`."""
    prompt_ids: list[int] = field(repr=False)
    seed: int = field(repr=False)
    reasoning: str = field(default="", repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply, to be added to a chat's messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


def _completion(sample: _core._Sample) -> Completion:
    calls = [ToolCall(id, name, json.loads(arguments)) for id, name, arguments in sample[7]]
    return Completion(*sample[:7], calls)


def _ids(given: Any) -> list[int]:
    try:
        ids = [operator.index(item) for item in given]
    except TypeError as error:
        raise InputError(f"token ids are a list of whole numbers, but {error}") from None
    for item in ids:
        if not 0 <= item < 2**31:
            raise InputError(f"{item} is not a token id")
    return ids


def _items(given: Any) -> list[Any]:
    if not isinstance(given, Iterable) or isinstance(given, Mapping | bytes):
        raise InputError(
            f"the prompt is a {type(given).__name__}; give text, or a list of ids or of messages"
        )
    return list(given.tolist() if hasattr(given, "tolist") else given)


def _take_variables(settings: dict[str, Any]) -> dict[str, Any]:
    """The keywords that are for the chat template, as a JSON request has them."""
    keys = ("tools", "chat_template_kwargs", "continue_final_message")
    taken = {key: settings.pop(key, None) for key in keys}
    return {key: value for key, value in taken.items() if value is not None}


def _prompt(given: Any, variables: dict[str, Any]) -> str | _core.JsonChat | list[int]:
    items = [] if isinstance(given, str) else _items(given)
    if items and isinstance(items[0], Mapping):
        return _core.JsonChat(to_json({**variables, "messages": items}, "the chat"))
    if variables:
        raise InputError(f"{next(iter(variables))} is for a chat; give a list of messages")
    return given if isinstance(given, str) else _ids(items)


class Stream(Iterator[str]):
    """A sample's text in pieces of whole characters, generated as they are read."""

    def __init__(self, core: _core.Stream, listener: Listener) -> None:
        self._source: _core.Stream | Completion = core
        self._listener, self._lock = listener, threading.RLock()

    def __next__(self) -> str:
        with self._lock:
            source = self._source
            piece = None if isinstance(source, Completion) else source.next(self._listener)
        if piece is None:
            raise StopIteration
        return piece

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends it early and frees its cache, as dropping it does. `result` stays."""
        with self._lock:
            self._source = self.result

    @property
    def result(self) -> Completion:
        """All that has been generated so far."""
        with self._lock:
            source = self._source
            return source if isinstance(source, Completion) else _completion(source.samples()[0])


class Model:
    """A model on its device, from `load`. Any thread may use it."""

    def __init__(self, core: _core.Model, name: str, quiet: bool) -> None:
        self._core, self._quiet = core, quiet
        self._seen: set[str] = set()
        self.name = name
        self.vocab_size = core.vocab_size()
        self.context_length = core.context_length()

    def __repr__(self) -> str:
        return f"<backspool.Model {self.name!r}>"

    def _listener(self) -> Listener:
        return Listener(self._quiet, seen=self._seen)

    def _complete(
        self, given: Any, settings: dict[str, Any], is_chat: bool
    ) -> Completion | list[Completion]:
        variables = _take_variables(settings)
        if not isinstance(given, str):
            given = _items(given)
        is_one = isinstance(given, str) or (
            bool(given) and (isinstance(given[0], Mapping) or not isinstance(given[0], Iterable))
        )
        prompts = [_prompt(one, variables) for one in ([given] if is_one else given)]
        if is_chat and not (prompts and all(isinstance(p, _core.JsonChat) for p in prompts)):
            raise InputError('a chat is a list of messages, as [{"role": "user", "content": "Hi"}]')
        samples = self._core.generate(prompts, keywords(settings), self._listener())
        results = [_completion(sample) for sample in samples]
        return results[0] if is_one and settings.get("num_samples") is None else results

    # To a type checker a str is a list of them, so the order of these matters.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Sequence[int], *, num_samples: None = None, **keys: Unpack[GenerateKeys]
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompt: Iterable[str | Ids] | Ids,
        *,
        num_samples: int | None = None,
        **keys: Unpack[GenerateKeys],
    ) -> list[Completion]: ...
    @with_keywords_of("generate")
    def generate(self, prompt: Any, **settings: Any) -> Completion | list[Completion]:
        """Continues a text or a list of ids.

        A list of prompts runs together, the Nth with the seed plus N. That or `num_samples` gives a
        list: each prompt's samples in turn.
        """
        return self._complete(prompt, settings, is_chat=False)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Messages, *, num_samples: None = None, **keys: Unpack[GenerateKeys]
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Iterable[Messages] | Messages,
        *,
        num_samples: int | None = None,
        **keys: Unpack[GenerateKeys],
    ) -> list[Completion]: ...
    @with_keywords_of("generate")
    def chat(self, messages: Any, **settings: Any) -> Completion | list[Completion]:
        """Replies to a list of messages, or as `generate` does to a list of those.

        The template also sees `tools`, and the variables in the dict `chat_template_kwargs`.
        Calls and reasoning are taken out of the text.
        With `continue_final_message`, the model goes on with the last message.
        """
        return self._complete(messages, settings, is_chat=True)

    @with_keywords_of("generate")
    def stream(self, prompt: str | Ids | Messages, **keys: Unpack[GenerateKeys]) -> Stream:
        """Continues a text or ids, or replies to messages as `chat` does, a piece at a time."""
        settings = dict(keys)
        given, listener = _prompt(prompt, _take_variables(settings)), self._listener()
        return Stream(self._core.stream(given, keywords(settings), listener), listener)

    def logits(self, ids: Ids) -> NDArray[np.float32]:
        """[length, vocabulary]. Row i predicts the token after `ids[i]`."""
        return self._core.logits(_ids(ids), self._listener())

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """With `add_special`, inside the tokenizer's template, which often adds BOS."""
        if not isinstance(text, str):
            raise InputError(f"the text is a {type(text).__name__}; give a str")
        return self._core.encode(text, bool(add_special), self._listener())

    def decode(self, ids: Ids) -> str:
        """A character that the ids leave incomplete becomes U+FFFD."""
        return self._core.decode(_ids(ids))


@with_keywords_of("load")
def load(model: StrPath, *, quiet: bool = False, **keys: Unpack[LoadKeys]) -> Model:
    """Loads a model folder, an adapter, a run, or a model from the hub.

    Settings for sampling become the defaults of its calls. With `quiet`, neither this call nor
    those show notes or progress.
    """
    name = text_of("model", model)
    return Model(_core.load(name, keywords(keys), Listener(quiet)), name, quiet)
