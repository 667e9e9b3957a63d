import json
import os
import pty
import signal
import subprocess

import pytest
from chats import turns, write_records
from program import HAS_MPI, MODELS, command_line, mpirun, prose, refused, row, rows, run

GREEDY = {"temperature": 0, "k": 12, "dtype": "float32", "threads": 1}


def lines(*messages):
    return "".join(message + "\n" for message in messages).encode()


def reply_to(model, *texts, system=""):
    """What `sample` says after these turns."""
    roles = ["user", "assistant"] * len(texts)
    prompt = "".join(f"[{role}]{text}\n" for role, text in zip(roles, texts, strict=False))
    return row("sample", m=model, p=system + prompt + "[assistant]", **GREEDY)


def test_it_keeps_the_history_and_its_cache(chat_model, device):
    typed = lines(first := prose(30).replace("\n", ""), "", "a dog\\", "ran", "/clear", "then")
    keys = {"m": chat_model, "system": "Hm.", "device": device, "input": typed, **GREEDY}
    replies = rows("chat", **keys)
    chats = [[first], [first, replies[0]["text"], "a dog\nran"], ["then"]]
    for reply, texts in zip(replies, chats, strict=True):
        expected = reply_to(chat_model, *texts, system="[system]Hm.\n")
        assert reply["ids"] == expected["ids"]
        assert reply["prompt_tokens"] == len(expected["prompt_ids"])
    assert replies[1]["cached_tokens"] >= replies[0]["prompt_tokens"]
    assert run("chat", **keys).out == "".join(reply["text"] + "\n" for reply in replies)


def test_a_long_chat_drops_its_oldest_turns(chat_model):
    result = run("chat", "--json", m=chat_model, context=200, input=lines(*"abcdefgh"), **GREEDY)
    replies = [json.loads(line) for line in result.out.splitlines()]
    assert "outgrown the context of 200 tokens" in result.err
    assert all(len(reply["ids"]) == 12 and reply["prompt_tokens"] <= 188 for reply in replies)
    at = next(
        i for i in range(1, 8) if replies[i]["prompt_tokens"] < replies[i - 1]["prompt_tokens"]
    )
    earlier = [text for i in range(at) for text in ("abcdefgh"[i], replies[i]["text"])]
    endings = (reply_to(chat_model, *earlier[i:], "abcdefgh"[at]) for i in range(0, 2 * at, 2))
    kept = next(ending for ending in endings if len(ending["prompt_ids"]) <= 100)
    assert replies[at]["prompt_tokens"] == len(kept["prompt_ids"])
    assert replies[at]["ids"] == kept["ids"]


def test_messages_are_text_whichever_way_they_come(chat_model):
    parts = [{"type": "text", "text": text} for text in "ab"]
    write_records("p.jsonl", [{"messages": turns(content)} for content in (parts, "a\nb")])
    joined, plain = rows("sample", m=chat_model, prompts="p.jsonl", k=1)
    assert joined["prompt_ids"] == plain["prompt_ids"]
    for content in (None, 3, [], [{"type": "image"}]):
        write_records("p.jsonl", [{"messages": turns(content)}])
        refused(["line 1", "message 1"], "sample", m=chat_model, prompts="p.jsonl")


def test_refusals(chat_model):
    refused("shorten", "chat", m=chat_model, context=64, input=lines("z" * 64))
    refused("UTF-8", "chat", m=chat_model, input=b"\xff\n")
    refused("no chat template", "chat", m=chat_model, chat_template="none")
    refused("tokenizer", "chat", m=MODELS / "gpt2")


def test_at_a_terminal_only_ctrl_d_ends_it(chat_model):
    keyboard, terminal = pty.openpty()
    keys = {"m": chat_model, "k": 60_000, "ignore_eos": True, "threads": 1}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    chat = subprocess.Popen(command_line(["chat"], keys), stdin=terminal, **pipes)

    def wait_for(words):
        seen = b""
        while not seen.endswith(words):
            seen += (byte := chat.stderr.read(1))
            assert byte, seen

    try:
        wait_for(b"\n> ")
        os.write(keyboard, b"dropped\\\n")
        wait_for(b"  ")
        chat.send_signal(signal.SIGINT)
        wait_for(b"Ctrl-D ends the chat.)\n> ")
        os.write(keyboard, b"\xff\n")
        wait_for(b"not UTF-8 at byte 1\n> ")
        os.write(keyboard, b"a" * 4200 + b"\n")
        wait_for(b"not sent; split it with \\\n> ")
        for _ in range(2):
            os.write(keyboard, b"the cat\n")
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            wait_for(b"> ")
            assert chat.stdout.read(1 << 20).endswith(b"\n")
        os.write(keyboard, b"\x04")
        assert chat.wait(120) == 0
    finally:
        chat.kill()


@pytest.mark.skipif(not HAS_MPI, reason="needs MPI")
def test_ranks_hold_the_same_chat(chat_model):
    keys = GREEDY | {"m": chat_model, "temperature": 1, "seed": 3, "input": lines("a", "b")}
    assert run("chat", prefix=mpirun(2), **keys).out == run("chat", **keys).out
