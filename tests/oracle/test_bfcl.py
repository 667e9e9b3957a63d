"""A real model's tool calls, against those in transformers' greedy text."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from program import shared
from serving import Server

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
MODEL, MOST_TOKENS = "ibm-granite/granite-4.0-350m", 128


def chats(count):
    lines = shared("tools/simple_python.jsonl").read_text().splitlines()[:count]
    for case in map(json.loads, lines):
        tools = [{"type": "function", "function": function} for function in case["function"]]
        yield {"messages": case["question"][0], "tools": tools}


def greedy_texts(asked):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = [
        tokenizer.apply_chat_template(
            chat["messages"], tools=chat["tools"], add_generation_prompt=True, tokenize=False
        )
        for chat in asked
    ]
    for first in range(0, len(prompts), 10):
        batch = prompts[first : first + 10]
        given = tokenizer(batch, return_tensors="pt", padding=True, add_special_tokens=False)
        ids = model.generate(**given, do_sample=False, max_new_tokens=MOST_TOKENS)
        yield from tokenizer.batch_decode(ids[:, given.input_ids.shape[1] :])


def calls_in(text):
    calls = []
    for call in re.findall("<tool_call>(.*?)</tool_call>", text, re.DOTALL):
        with contextlib.suppress(json.JSONDecodeError):  # A malformed one stays text.
            calls.append(json.loads(call))
    return calls


def served_calls(server, chat):
    body = chat | {"temperature": 0, "max_tokens": MOST_TOKENS}
    message = server.ask("/v1/chat/completions", body)["choices"][0]["message"]
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [function | {"arguments": json.loads(function["arguments"])} for function in functions]


def test_granite_makes_transformers_calls(request):
    asked = list(chats(request.config.getoption("--calls")))
    expected = [calls_in(text) for text in greedy_texts(asked)]
    assert any(expected)
    with Server(MODEL) as server, ThreadPoolExecutor(20) as clients:
        assert list(clients.map(lambda chat: served_calls(server, chat), asked)) == expected
    print(f"{sum(map(bool, expected))} of {len(asked)} replies have calls")
