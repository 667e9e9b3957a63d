"""Trains and runs language models.

    run = backspool.train(init_from="HuggingFaceTB/SmolLM2-135M-Instruct", dataset="chats.jsonl")
    model = backspool.load(run.out_dir)
    print(model.chat([{"role": "user", "content": "Hi"}]).text)

Each function's keywords are the options of the command that does its job; its help lists them.
"""

# Outside a wheel the library uses the system's OpenSSL. Python's may be newer, so it loads first.
import hashlib  # noqa: F401

from backspool._core import version as __version__
from backspool._errors import Diverged, Error, InputError, OutOfMemory
from backspool._jobs import Run, evaluate, export, sweep, train
from backspool._model import Completion, Model, Stream, ToolCall, load

__all__ = [
    "Completion",
    "Diverged",
    "Error",
    "InputError",
    "Model",
    "OutOfMemory",
    "Run",
    "Stream",
    "ToolCall",
    "__version__",
    "evaluate",
    "export",
    "load",
    "sweep",
    "train",
]
