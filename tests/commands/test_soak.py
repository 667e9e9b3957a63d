"""Many clients at once, some of them rude, on a cache that is too small for them all."""

import collections
import json
import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agents import PLACE, TEMPLATES
from chats import turns
from program import NEEDS_GRAMMAR, prose
from serving import Server, message, response_on, until

CLIENTS, ROUNDS = 256, 5
TEMPLATE = TEMPLATES / "json.jinja"
TOOLS = [{"type": "function", "function": {"name": "place", "parameters": PLACE}}]
FORMATS = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": PLACE}}},
    {"response_format": {"type": "json_object"}},
    {"regex": "((the|a) (cat|dog) )+"},
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 120},
]


def good_request(seed):
    choose = random.Random(seed)
    text = prose(choose.choice([0, 40])) + " " + prose(choose.randint(1, 25), seed)  # Starts recur.
    body = {"seed": seed, "max_tokens": choose.randint(1, 60), "n": choose.choice([1, 1, 1, 3])}
    body |= choose.choice([{"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 0.5}])
    body |= choose.choice([{}, {"stop": ["slept", "og r"]}, {"logit_bias": {"97": 3}}])
    if choose.random() < 0.1:
        body = {"input": text, "seed": seed, "max_output_tokens": body["max_tokens"]}
        return "/v1/responses", body | choose.choice(
            [{}, {"text": {"format": {"type": "json_object"}}}]
        )
    if choose.random() < 0.4:
        body |= choose.choice([{}, choose.choice(FORMATS)])
        return "/v1/chat/completions", body | {"messages": turns(text), "logprobs": True}
    prompt = choose.choice([text, [text, "the"], list(text.encode())[:60]])
    return "/v1/completions", body | {"prompt": prompt, "logprobs": 1, "echo": seed % 5 == 0}


def gathered(answers):
    """Each choice's text and reason, and all the logprobs, from a whole answer or its events."""
    texts, logprobs = collections.defaultdict(str), collections.defaultdict(list)
    answers = list(answers)
    response = answers[-1].get("response", answers[-1])
    if "output" in response:
        return [item["content"] for item in response["output"]] + [response["status"]], []
    for choice in (choice for answer in answers for choice in answer["choices"]):
        said = choice.get("message") or choice.get("delta") or {"content": choice["text"]}
        texts[choice["index"]] += "".join(
            [said.get("reasoning_content", ""), said["content"] or ""]
            + [call["function"]["arguments"] for call in said.get("tool_calls", [])]
            + [choice["finish_reason"] or ""]
        )
        scores = choice["logprobs"]
        logprobs[choice["index"]] += scores.get("token_logprobs", [])
        logprobs[choice["index"]] += [token["logprob"] for token in scores.get("content", [])]
    return texts, [logprob for index in sorted(logprobs) for logprob in logprobs[index]]


def objects_in(body):
    """A whole answer, or a stream's events."""
    if body.startswith(b"{"):
        return [json.loads(body)]
    return [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]


def visit(server, cases, seed):
    choose = random.Random(seed)
    path, body, (texts, logprobs) = choose.choice(cases)
    body = body | {"stream": choose.random() < 0.5}
    (kind,) = choose.choices(["good", "leaves", "malformed", "cut short"], [75, 12, 10, 3])
    with server.connect() as connection:
        if kind == "good":
            connection.sendall(message(body, path))
            with response_on(connection) as response:
                assert response.status == 200, response.read()
                answer = gathered(objects_in(response.read()))
            assert answer[0] == texts
            assert answer[1] == pytest.approx(logprobs, abs=1e-4)
        elif kind == "leaves":
            limit = "max_output_tokens" if "input" in body else "max_tokens"
            connection.sendall(message(body | {limit: 200, "stop": []}, path))
            for _ in range(choose.randint(0, 3) if body["stream"] else 0):
                connection.recv(100)
            connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", seed % 2, 0)
            )
        elif kind == "malformed":
            data = json.dumps(body).encode()
            damaged = [data[: choose.randrange(len(data))], choose.randbytes(50), b'{"n": "a"}']
            connection.sendall(message(choose.choice(damaged), path))
            with response_on(connection) as response:
                assert response.status == 400 and json.load(response)["error"]["message"]
        else:
            data = message(body, path)
            connection.sendall(data[: choose.randrange(len(data))])
    return kind


@NEEDS_GRAMMAR
def test_soak(chat_model, request):
    with Server(chat_model, chat_template=TEMPLATE, max_sequences=1) as alone:
        cases = [(*asked, gathered([alone.ask(*asked)])) for asked in map(good_request, range(300))]
    kinds, megabytes = collections.Counter(), []
    with (
        Server(chat_model, chat_template=TEMPLATE, cache_tokens=2048, max_queue=2048) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        process = Path(f"/proc/{server.process.pid}")
        is_sanitized = "libasan" in (process / "maps").read_text()  # It is slow, and keeps memory.
        each = request.config.getoption("--requests") // ROUNDS // (10 if is_sanitized else 1)
        for first in range(0, each * ROUNDS, each):
            kinds.update(clients.map(lambda i: visit(server, cases, i), range(first, first + each)))
            until(lambda: server.metrics()["connections"] == 1 and server.is_idle())
            megabytes.append(int((process / "statm").read_text().split()[1]) * 4096 / 1e6)
        figures = server.metrics()
    print(dict(kinds), f"{figures['preemptions_total']:.0f} preemptions; MB by round:", megabytes)
    assert figures["preemptions_total"] > 0 and figures["abandoned_requests_total"] > 0
    assert is_sanitized or megabytes[-1] < megabytes[1] + 3
