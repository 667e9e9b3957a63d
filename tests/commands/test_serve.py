"""The fields of the server's requests. tests/oracle/test_openai.py checks what it answers."""

import json
from pathlib import Path

import pytest
from chats import turns
from corpora import WITH_BOS
from program import MODELS, row, rows, run
from serving import Server

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(chat_model):
    with Server(chat_model) as running:
        yield running


def texts(answer):
    return [choice["text"] for choice in answer["choices"]]


def test_it_draws_what_sample_does(chat_model, device):
    options = {"seed": 5, "temperature": 1.3, "top_k": 9, "top_p": 0.95, "min_p": 0.01}
    options |= {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": -0.2}
    common = {"m": chat_model, "dtype": "float32", "device": device, "k": 30, "p": "the cat"}
    expected = [sample["text"] for sample in rows("sample", num_samples=3, **common, **options)]
    reply = row("sample", system="Hm.", **common, **options)["text"]
    with Server(chat_model, device=device) as plain:
        assert texts(plain.complete(prompt="the cat", n=3, max_tokens=30, **options)) == expected
    flags = {"system": "Hm.", "max_new_tokens": 30, "speculate": 4}
    with Server(chat_model, device=device, **flags, **options) as preset:
        assert texts(preset.complete(prompt="the cat", n=3)) == expected
        assert texts(preset.complete(prompt="the cat", n=3, seed=6)) != expected
        answer = preset.ask(CHAT, {"messages": turns("the cat")})
        assert answer["choices"][0]["message"]["content"] == reply


def test_a_model_without_a_tokenizer_works_on_ids():
    expected = row("sample", m=MODELS / "gpt2", p="3 1 4", k=5, temperature=0, dtype="float32")
    with Server(MODELS / "gpt2") as server:
        answer = server.complete(prompt=[3, 1, 4], max_tokens=5, temperature=0, logprobs=0)
        assert texts(answer) == [expected["text"]]
        assert list(map(int, answer["choices"][0]["logprobs"]["tokens"])) == expected["ids"]
        assert "tokenizer" in server.ask("/tokenize", {"prompt": "a"}, 400)["error"]["message"]
        assert "tokenizer" in server.ask(CHAT, {"messages": turns("a")}, 400)["error"]["message"]


def test_a_completion_may_do_without_bos(tiny):
    Path("text.txt").write_text("ab" * 300)
    run("train", tiny, tokenizer=WITH_BOS, max_iters=1)
    with Server("out") as server:
        usual = server.complete(prompt="a", max_tokens=1)
        bare = server.complete(prompt="a", max_tokens=1, add_special_tokens=False)
    assert (usual["usage"]["prompt_tokens"], bare["usage"]["prompt_tokens"]) == (2, 1)


def test_tokenize_and_detokenize(server, chat_model):
    ids = row("tokenize", m=chat_model, p="a café 木")["ids"]
    answer = server.ask("/tokenize", {"prompt": "a café 木"})
    assert (answer["tokens"], answer["count"]) == (ids, len(ids))
    assert server.ask("/detokenize", {"tokens": ids}) == {"prompt": "a café 木"}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "c"}, *turns(parts)]
    ids = server.ask("/tokenize", {"messages": messages, "chat_template_kwargs": {"heading": "H"}})
    text = server.ask("/detokenize", {"tokens": ids["tokens"]})["prompt"]
    assert text == "H[system]c\n[user]a\nb\n[assistant]"
    assert server.ask("/detokenize", {"tokens": [9999]}, 400)["error"]["param"] == "tokens"


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "prompt", 3),
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", [[]]),
        (COMPLETIONS, "prompt", [1, "a"]),
        (COMPLETIONS, "prompt", [9999]),
        (COMPLETIONS, "prompt", ["a"] * 2000),
        (COMPLETIONS, "temperature", -1),
        (COMPLETIONS, "temperature", "1"),
        (COMPLETIONS, "top_p", -1),
        (COMPLETIONS, "top_k", 1.5),
        (COMPLETIONS, "n", 129),
        (COMPLETIONS, "max_tokens", -2),
        (COMPLETIONS, "stop", [1]),
        (COMPLETIONS, "stop", ["a"] * 65),
        (COMPLETIONS, "stop", "a" * 1025),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "logit_bias", {"a": 1}),
        (COMPLETIONS, "logit_bias", {"9999": 1}),
        (COMPLETIONS, "logit_bias", {"1": 101}),
        (COMPLETIONS, "stream", "yes"),
        (COMPLETIONS, "stream_options", 1),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "suffix", "a"),
        (COMPLETIONS, "typical_p", 0.5),
        (COMPLETIONS, "file", "text.txt"),
        (CHAT, "messages", None),
        (CHAT, "messages", ["a"]),
        (CHAT, "messages", [{"role": "user"}]),
        (CHAT, "messages", [{"role": "king", "content": "a"}]),
        (CHAT, "messages", turns([{"type": "image_url", "image_url": {"url": "a.png"}}])),
        (CHAT, "messages", [*turns("a"), {"role": "assistant", "tool_calls": [{}]}]),
        (CHAT, "add_special_tokens", True),
        (CHAT, "top_logprobs", 2),
        (CHAT, "chat_template_kwargs", []),
        (CHAT, "chat_template", "own.jinja"),
        (CHAT, "response_format", {"type": "yaml"}),
        (CHAT, "tools", [{"type": "function"}]),
        (CHAT, "tool_choice", "required"),
        (CHAT, "verbosity", "low"),
        (CHAT, "reasoning_effort", "great"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_field_is_named(server, path, field, value):
    body = {"prompt": "a"} if path == COMPLETIONS else {"messages": turns("a")}
    error = server.ask(path, body | {field: value}, 400)["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", field)
    assert field in error["message"]


def test_fields_that_ask_for_nothing_pass(server):
    idle = {"tools": [], "response_format": {"type": "text"}, "user": "u", "seed": None, "a": None}
    idle |= {"echo": False, "best_of": 1, "logprobs": False, "length_penalty": 1.0}
    idle |= {"verbosity": "medium", "reasoning_effort": "none", "cache_prompt": True}
    idle |= {"prompt_cache_options": {"ttl": "30m"}, "stop_token_ids": []}
    server.ask(CHAT, {"messages": turns("a"), "max_tokens": 1, "top_k": -1} | idle)
    assert server.complete(prompt="a", **idle)["choices"][0]["logprobs"] is None


def test_a_seed_of_minus_1_is_random(chat_model):
    body = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}
    with Server(chat_model, seed=3) as seeded:
        assert texts(seeded.complete(**body)) == texts(seeded.complete(**body))
        assert texts(seeded.complete(**body, seed=-1)) != texts(seeded.complete(**body, seed=-1))


def test_a_length_of_minus_1_fills_the_context(chat_model):
    with Server(chat_model, context=70, ignore_eos=True, max_new_tokens=3) as short:
        assert short.complete(prompt="a", max_tokens=-1)["usage"]["total_tokens"] == 70
        for field in ["max_tokens", "max_completion_tokens"]:
            answer = short.ask(CHAT, {"messages": turns("a"), field: -1})
            assert answer["usage"]["total_tokens"] == 70


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_final_message_is_continued_wherever_it_is_asked(server, chat_model, is_nested):
    flag = {"continue_final_message": True}
    chat = {"messages": turns("a", "the c")} | (
        {"chat_template_kwargs": flag} if is_nested else flag
    )
    keys = {"temperature": 0, "max_tokens": 5}
    prompt = "[user]a\n[assistant]the c"
    ids = server.ask("/tokenize", {"prompt": prompt})["tokens"]
    assert server.ask("/tokenize", chat)["tokens"] == ids
    (choice,) = server.ask(CHAT, chat | keys)["choices"]
    assert [choice["message"]["content"]] == texts(server.complete(prompt=prompt, **keys))
    line = json.dumps(chat).encode()
    assert row("sample", m=chat_model, prompts="-", k=1, input=line)["prompt_ids"] == ids
    assert row("tokenize", m=chat_model, messages="-", input=line)["ids"] == ids
    bare = {"m": chat_model, "messages": "-", "input": json.dumps(chat["messages"]).encode()}
    assert row("tokenize", "--continue-final-message", **bare)["ids"] == ids
    error = server.ask(CHAT, chat | {"add_generation_prompt": True}, 400)["error"]
    assert error["param"] == "continue_final_message"


def test_many_template_variables_are_taken(server, chat_model):
    """So many that comparing each with the rest would stall the suite."""
    variables = {f"key{i}": i for i in range(100_000)} | {"heading": "H"}
    chat = {"messages": turns("a"), "chat_template_kwargs": variables}
    line = json.dumps(chat | {"heading": "outer"}).encode()
    ids = row("tokenize", m=chat_model, messages="-", input=line)["ids"]
    assert ids == server.ask("/tokenize", chat)["tokens"]
    assert server.ask("/detokenize", {"tokens": ids})["prompt"].startswith("H[user]")


def test_no_reasoning_effort_turns_thinking_off(chat_model):
    Path("own.jinja").write_text("{{ messages[0].content }}{{ enable_thinking }}")
    body = {"messages": turns("a"), "reasoning_effort": "none"}
    with Server(chat_model, chat_template="own.jinja") as own:
        for kwargs, text in [({}, "aFalse"), ({"enable_thinking": True}, "aTrue")]:
            found = own.ask("/tokenize", body | {"chat_template_kwargs": kwargs})
            assert found == own.ask("/tokenize", {"prompt": text})


def test_special_tokens_stay_out_of_a_reply_and_may_stop_it(server):
    special = "<|endoftext|>"
    (token,) = server.ask("/tokenize", {"prompt": special})["tokens"]
    keys = {"logit_bias": {token: 12}, "ignore_eos": True, "seed": 1, "max_tokens": 60}

    def reply(**more):
        answer = server.ask(CHAT, {"messages": turns("a")} | keys | more)
        return answer["choices"][0]["message"]["content"]

    whole = reply(skip_special_tokens=False)
    assert special in whole and reply() == whole.replace(special, "") != ""
    after = whole.rpartition(special)[2][:2]
    for stop in [special, special + after, special + "never"]:
        assert reply(stop=stop) == whole.partition(stop)[0].replace(special, "")
    (whole,) = texts(server.complete(**keys, skip_special_tokens=False))
    assert special in whole and texts(server.complete(**keys)) == [whole.replace(special, "")]


def test_a_top_p_of_0_is_greedy(server):
    first, second = (server.complete(prompt="a", **{key: 0}) for key in ("top_p", "temperature"))
    assert first["choices"] == second["choices"]


def test_a_default_length_fits_the_limit_on_logprobs(server):
    body = {"messages": turns("a"), "n": 8, "logprobs": True, "top_logprobs": 20, "stop": " "}
    assert len(server.ask(CHAT, body)["choices"]) == 8
