"""A small model that has learnt by heart to reason, to call a tool and to use its result."""

import json

from chats import write_records
from program import ROOT, run

TEMPLATES = ROOT / "tests/fixtures/templates"
QUESTION, THOUGHT, RESULT, ANSWER = "Is Åre cold?", "Look it up.", "-3", "Yes, it is."
BOTH = "Both?"
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Gives degrees.", "parameters": PARAMETERS},
}
PLACE = {
    "type": "object",
    "properties": {"town": {"enum": ["Åre", "Oslo"]}, "cold": {"type": "boolean"}},
    "required": ["town", "cold"],
    "additionalProperties": False,
}


def calling(*towns):
    functions = [{"name": "weather", "arguments": {"town": town}} for town in towns]
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": calls}


def make_agent_model(folder):
    result = {"role": "tool", "content": RESULT}
    answer = {"role": "assistant", "content": ANSWER}
    forgetful = calling("Åre") | {"reasoning_content": ""}  # Some clients drop the reasoning.
    question, both = ({"role": "user", "content": text} for text in (QUESTION, BOTH))
    records = [
        {"messages": [question, calling("Åre"), result, answer], "tools": [TOOL]},
        {"messages": [question, forgetful | {"weight": 0}, result, answer], "tools": [TOOL]},
        {"messages": [both, calling("Åre", "Oslo"), result, result, answer], "tools": [TOOL]},
        {"messages": [question, answer | {"reasoning_content": THOUGHT}]},
    ]
    write_records(folder / "chats.jsonl", records * 4)
    (folder / "text.txt").write_text(json.dumps(records, ensure_ascii=False) * 20)
    shape = {"model": "llama", "n_layer": 2, "n_head": 2, "n_embd": 64, "block_size": 512}
    keys = {"device": "cpu", "threads": 1, "eval_iters": 1}
    data = {"dataset": folder / "text.txt", "tokenizer": "bpe", "vocab_size": 320}
    run("train", out_dir=folder / "base", max_iters=1, batch_size=1, **shape, **data, **keys)
    data = {"dataset": folder / "chats.jsonl", "val_dataset": folder / "chats.jsonl"}
    steps = {"max_iters": 150, "examples_per_update": 4, "learning_rate": 1e-2}
    start = {"init_from": folder / "base", "chat_template": TEMPLATES / "json.jinja"}
    run("train", out_dir=folder / "tuned", **start, **data, **steps, **keys)
    return folder / "tuned/last"
