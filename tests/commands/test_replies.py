"""Schemas, tools and reasoning, in `sample`, `chat` and `serve`."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from agents import ANSWER, BOTH, PLACE, QUESTION, RESULT, THOUGHT, TOOL
from chats import turns, write_records
from program import HAS_MPI, NEEDS_GRAMMAR, mpirun, refused, row, rows, run
from serving import Server, children_of, events, message, response_on, until

pytestmark = NEEDS_GRAMMAR
CHAT = "/v1/chat/completions"
LIST = r"((the|a) (cat|dog) sat\. ){6}"


@pytest.fixture(scope="module")
def server(agent_model):
    with Server(agent_model, temperature=0) as running:
        yield running


def reply(server, text=QUESTION, **body):
    return server.ask(CHAT, {"messages": turns(text)} | body)["choices"][0]


def test_neither_a_batch_nor_a_draft_changes_a_constrained_sample(chat_model, device):
    prompts = [{"prompt": "the cat sat. " * 3, "seed": seed} for seed in range(6)]
    for prompt in prompts[::2]:
        prompt["regex"] = LIST
    prompts[1]["json_schema"] = PLACE
    keys = {"m": chat_model, "device": device, "dtype": "float32", "max_new_tokens": 150}
    alone = []
    for prompt in prompts:
        write_records("one.jsonl", [prompt])
        alone.append(row("sample", prompts="one.jsonl", **keys))
    assert all(re.fullmatch(LIST, sample["text"]) for sample in alone[::2])
    assert list(json.loads(alone[1]["text"])) == ["town", "cold"]
    write_records("all.jsonl", prompts)
    for draft in [0, 8]:
        together = rows("sample", prompts="all.jsonl", speculate=draft, **keys)
        assert [sample["ids"] for sample in together] == [sample["ids"] for sample in alone]


def test_drafts_are_accepted_under_a_constraint(chat_model):
    with Server(chat_model, speculate=8) as server:
        text = server.complete(prompt="a", regex="(a cat ){20}", max_tokens=200)["choices"][0][
            "text"
        ]
        figures = server.metrics()
    assert (
        text == "a cat " * 20 and figures["steps_total"] < 0.8 * figures["generated_tokens_total"]
    )


def test_a_reply_without_a_stop_token_ends_with_its_pattern(chat_model):
    sample = row("sample", "--ignore-eos", m=chat_model, p="a", regex="(cat ){9}", speculate=8)
    assert (sample["text"], sample["finish_reason"]) == ("cat " * 9, "stop")


def test_logprobs_are_the_models_own(chat_model):
    forced = row("sample", m=chat_model, p="the", regex="Z")
    assert forced["text"] == "Z" and forced["logprobs"][0] < -3


def test_sample_takes_a_schema_from_a_file(agent_model):
    Path("place.json").write_text(json.dumps(PLACE))
    sample = row(
        "sample", "--instruct", m=agent_model, p=QUESTION, json_schema="place.json", temp=0
    )
    assert sample["reasoning"] == THOUGHT and list(json.loads(sample["text"])) == ["town", "cold"]
    refused("nowhere.json", "sample", m=agent_model, json_schema="nowhere.json")
    refused("not both", "sample", m=agent_model, json_schema="place.json", regex="a")


def test_chat_asks_for_each_calls_result(agent_model):
    keys = {"m": agent_model, "tools": json.dumps([TOOL]), "temperature": 0}
    typed = f"{BOTH}\n{RESULT}\n{RESULT}\n".encode()
    result = run("chat", input=typed, **keys)
    assert result.out == f'weather {{"town": "Åre"}}\nweather {{"town": "Oslo"}}\n{ANSWER}\n'
    assert THOUGHT in result.err
    first, _ = rows("chat", input=typed, **keys)
    assert (first["finish_reason"], len(first["tool_calls"])) == ("tool_calls", 2)


def test_tool_choice(server):
    assert len(reply(server, BOTH, tools=[TOOL])["message"]["tool_calls"]) == 2
    one = reply(server, BOTH, tools=[TOOL], parallel_tool_calls=False)
    assert len(one["message"]["tool_calls"]) == 1
    never = reply(server, tools=[TOOL], tool_choice="none", max_tokens=60)["message"]
    assert "tool_calls" not in never and "<call>" not in never["content"]
    other = {"type": "function", "function": {"name": "place", "parameters": PLACE}}
    named = {"type": "function", "function": {"name": "place"}}
    body = {"tools": [TOOL, other], "tool_choice": named}
    body["messages"] = turns(QUESTION, "<think>So.</think>")
    (call,) = reply(server, continue_final_message=True, **body)["message"]["tool_calls"]
    assert list(json.loads(call["function"]["arguments"])) == ["town", "cold"]


def test_a_call_that_is_cut_short_is_text(server):
    body = {"messages": turns(QUESTION), "tools": [TOOL]}
    body["max_tokens"] = server.ask(CHAT, body)["usage"]["completion_tokens"] - 3
    (choice,) = server.ask(CHAT, body)["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    assert choice["message"]["content"].startswith('<call>{"name": "weather"')
    with server.open(CHAT, body | {"stream": True}) as response:
        deltas = [event["choices"][0]["delta"] for event in events(response)]
    assert "".join(delta["content"] for delta in deltas) == choice["message"]["content"]


def test_reasoning_effort_reaches_the_template(server):
    tokens = server.ask("/tokenize", {"messages": turns("a"), "reasoning_effort": "low"})["tokens"]
    assert server.ask("/detokenize", {"tokens": tokens})["prompt"].startswith("[effort]low\n")


def test_a_template_with_no_tools_is_refused(chat_model):
    with Server(chat_model) as server:
        error = server.ask(CHAT, {"messages": turns("a"), "tools": [TOOL]}, 400)["error"]
    assert error["param"] == "tools" and "--chat-template" in error["message"]


@pytest.mark.parametrize(
    ("path", "field", "value", "words"),
    [
        (CHAT, "tools", [TOOL, TOOL], "two tools"),
        (CHAT, "tools", [{"type": "custom"}], "only functions"),
        (CHAT, "tools", [{"function": {"name": "a b"}}], "name"),
        (
            CHAT,
            "tools",
            [{"function": {"name": "a", "strict": True, "parameters": {"not": {}}}}],
            "not",
        ),
        (CHAT, "tool_choice", {"type": "function", "function": {"name": "a"}}, "no tools"),
        (CHAT, "tool_choice", "weather", "required"),
        (CHAT, "response_format", {"type": "json_schema"}, "JSON Schema"),
        (CHAT, "regex", "(", "never closed"),
        ("/v1/responses", "previous_response_id", "resp_1", "whole conversation"),
        (
            "/v1/responses",
            "input",
            [{"role": "user", "content": [{"type": "input_image"}]}],
            "text",
        ),
        ("/v1/responses", "text", {"format": {"type": "json_schema", "schema": {"if": {}}}}, "if"),
        ("/v1/responses", "tools", [{"type": "web_search"}], "only functions"),
        ("/v1/responses", "tools", [{"type": "function"}], "name"),
        ("/v1/responses", "tool_choice", "weather", '"function", "name"'),
        ("/v1/responses", "text", {"format": {"type": "json_schema"}}, "text.format.schema"),
        ("/v1/responses", "text", {"verbosity": "low"}, "verbosity"),
        ("/v1/responses", "reasoning", {"effort": "some"}, "reasoning.effort"),
        ("/v1/responses", "input", [], "input"),
        ("/v1/responses", "top_logprobs", 2, "not supported"),
    ],
)
def test_a_bad_field_is_named(server, path, field, value, words):
    body = {"messages": turns("a")} if path == CHAT else {"input": "a"}
    error = server.ask(path, body | {field: value}, 400)["error"]
    assert error["param"] == field and words in error["message"]
    chats_own = r"messages|response_format|reasoning_effort|\.function|json_schema\."
    assert path == CHAT or not re.search(chats_own, error["message"])


def test_compiling_stops_for_a_client_that_left_and_for_a_shutdown(chat_model):
    with Server(chat_model) as server:
        server.complete(prompt="a", regex="a")
        threads = Path(f"/proc/{server.process.pid}/task")
        idle = len(list(threads.iterdir()))
        hard = [{"prompt": "a", "regex": "((a?){100}){300}" + end} for end in "b" + "c" * 15]
        patient, *others = (server.connect(message(body)) for body in hard)
        until(lambda: len(list(threads.iterdir())) >= idle + len(hard))  # No worker is free.
        assert server.complete(prompt="a", regex="a")["choices"][0]["text"] == "a"
        for connection in others:
            connection.close()
        assert server.complete(prompt="a", regex="cat")["choices"][0]["text"] == "cat"
        server.process.terminate()
        with patient:
            assert response_on(patient).status == 503  # At the limit of time it would be 400.
        assert server.process.wait() == 0


@pytest.mark.skipif(not HAS_MPI, reason="it needs MPI")
@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel"])
def test_ranks_keep_to_a_constraint(chat_model, layout):
    keys = {"m": chat_model, "regex": LIST, "seed": 1, "dtype": "float32", "threads": 1}
    expected = row("chat", input=b"the cat\n", **keys)["text"]
    assert (
        row("chat", input=b"the cat\n", prefix=mpirun(2), **keys, **{layout: 2})["text"] == expected
    )


@pytest.mark.skipif(not HAS_MPI, reason="it needs MPI")
def test_clients_may_leave_while_ranks_compile(chat_model):
    with Server(chat_model, prefix=mpirun(2), tensor_parallel=2) as ranks:
        for count in range(20, 24):
            body = {"prompt": "a", "regex": f"(.{{{count}}}){{5}}", "stream": True}
            with ranks.connect(message(body)) as connection:
                connection.recv(1)  # The first rank has compiled it, and the other now begins.
        assert ranks.complete(prompt="a", regex="cat")["choices"][0]["text"] == "cat"
        until(ranks.is_idle)
        os.kill(children_of(ranks.process)[-1], signal.SIGTERM)
        assert ranks.process.wait() == 0, ranks.log()
