import json
from pathlib import Path

import pytest
from chats import turns
from program import refused, row, run


@pytest.fixture(autouse=True)
def chat(in_a_new_folder):
    Path("chat.json").write_text(json.dumps(turns("Hi")))
    Path("own.jinja").write_text("{{ messages[0].content }}{{ '>' if add_generation_prompt }}\n")


KEYS = {"m": "byte", "messages": "chat.json", "chat_template": "own.jinja"}


def test_messages_become_ids_or_text():
    assert row("tokenize", **KEYS)["ids"] == list(b"Hi>")
    assert run("tokenize", "--render", "--no-generation-prompt", **KEYS).out == "Hi"
    refused("--messages", "tokenize", "--render", m="byte", p="Hi")
    refused("no chat template", "tokenize", m="byte", messages="chat.json")


def test_a_processors_template_is_found():
    run("prepare", "own.jinja", data_format="text", tokenizer="byte", o="model")
    Path("model/chat_template.json").write_text('{"chat_template": "{{ messages | length }}"}')
    assert run("tokenize", "--render", m="model", messages="chat.json").out == "1"


@pytest.mark.parametrize(
    ("text", "words"),
    [("[", "JSON"), ("[]", "list of messages"), ("{}", "list of messages"), ("[{}]", "message 1")],
)
def test_bad_messages(text, words):
    Path("chat.json").write_text(text)
    refused(["chat.json", words], "tokenize", **KEYS)


def repeated(statement):
    return "{% set n = namespace(a='ab') %}{% for i in range(999) %}" + statement + "{% endfor %}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ 1 ** 999999999999 }}", "steps"),
        (repeated("{% set n.a = n.a + n.a %}"), "memory"),
        (repeated("{{ 'abcdefgh' * 99 * 999 }}"), "memory"),
        (repeated("{% set n.a = [n.a] %}"), "nested"),
        ("{{ " + "(" * 9999 + ")" * 9999 + " }}", "deep"),
        ("{{ 1" + " + 1" * 9999 + " }}", "deep"),
        ("{% if 1 %}" * 9999, "deep"),
        (" " * (1 << 21) + "a", "limit"),
        ("{{ 2 ** 64 }}", "64 bits"),
        ("\n{{ 'a' | wordwrap }}", "line 2: the filter 'wordwrap'"),
        ("{{ 'a'.swapcase() }}", "swapcase"),
        ("{% for m in messages recursive %}{% endfor %}", "recursive"),
        ("{{ messages | select }}", "generator"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_too_much_or_unsupported_is_refused(source, words):
    Path("own.jinja").write_text(source)
    refused(words, "tokenize", **KEYS)
