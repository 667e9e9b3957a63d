#!/usr/bin/env python3
"""From raw text to a served chat model: pretraining, chat tuning and GRPO, with a report.

The chats and the task both come from the text. The model is asked for a sentence with a given word,
and is rewarded if its reply has the word, repeats no long word and ends as a sentence does.
Other keys go to `train`.
"""

import argparse
import collections
import json
import random
import re
import shlex
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from harness import BACKSPOOL, Figures, figures_of, markdown_table

SIZES: dict[str, dict[str, Figures]] = {
    "cpu": {
        "pretrain": {"n_layer": 4, "n_head": 2, "n_embd": 128, "vocab_size": 2048}
        | {"block_size": 128, "batch_size": 16, "max_minutes": 2},
        "chat": {"learning_rate": 2e-3, "examples_per_update": 32, "max_iters": 300},
        "grpo": {"learning_rate": 3e-4, "examples_per_update": 16, "max_iters": 200},
    },
    "gpu": {
        "pretrain": {"n_layer": 8, "n_head": 4, "n_embd": 512, "vocab_size": 8192}
        | {"block_size": 512, "batch_size": 64, "max_minutes": 1},
        "chat": {"learning_rate": 1e-3, "examples_per_update": 64, "max_iters": 300},
        "grpo": {"learning_rate": 1e-4, "examples_per_update": 32, "max_iters": 200},
    },
}
REPLY_TOKENS, WORDS, CHATS = 40, 200, 20_000


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]{4,}", text.lower())


def request_for(word: str) -> str:
    return f"Write a sentence with the word {word}."


def give_rewards() -> None:
    for record in map(json.loads, sys.stdin):
        reply = record["completion"].strip()
        words = words_in(reply)
        is_sentence = len(set(words)) == len(words) >= 3 and reply.endswith((".", "!", "?"))
        print(int(is_sentence and record["word"] in words))


def write_task(files: list[Path], out: Path) -> list[str]:
    """Returns the words that GRPO holds out."""
    text = " ".join(file.read_text(errors="replace")[: 1 << 24] for file in files)
    sentences = [" ".join(s.split()) for s in re.findall(r"[^\s.!?\"][^.!?\"]*[.!?]", text)]
    sentences = [s for s in sentences if 20 <= len(s) <= 100 and "<|" not in s]  # No markers.
    counts = collections.Counter(word for s in sentences for word in words_in(s))
    words = [word for word, _ in counts.most_common(WORDS)]
    if len(words) < 20:
        sys.exit("the text has too few sentences of 20 to 100 characters")
    dice = random.Random(0)
    dice.shuffle(sentences)
    dice.shuffle(words)
    with (out / "chats.jsonl").open("w") as file:
        for sentence in sentences[:CHATS]:
            if own := [word for word in words_in(sentence) if word in words]:
                chat = {"prompt": request_for(dice.choice(own)), "completion": sentence}
                print(json.dumps(chat), file=file)
    with (out / "prompts.jsonl").open("w") as file:
        for word in words:
            print(json.dumps({"prompt": request_for(word), "word": word}), file=file)
    return words[-len(words) // 4 :]


def train(out_dir: Path, overrides: list[str], *config: str, **keys: object) -> Figures:
    start = time.monotonic()
    options = [f"--{key}={value}" for key, value in keys.items()]
    command = [BACKSPOOL, "train", *config, f"--out_dir={out_dir}", "--resume=auto", *options]
    if status := subprocess.run([*command, *overrides], check=False).returncode:
        sys.exit(status)
    state = json.loads((out_dir / "last/trainer.json").read_text())
    return {"Stage": out_dir.name, "Updates": state["step"], "Seconds": time.monotonic() - start}


def ask_server(model: Path, words: list[str]) -> list[str]:
    command = [BACKSPOOL, "serve", f"--model={model}", "--port=0", "--json", "--api-key=local"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            url = json.loads(server.stdout.readline())["url"] + "/v1/chat/completions"
            client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            replies = []
            for word in words:
                chat = [{"role": "user", "content": request_for(word)}]
                body = json.dumps({"messages": chat, "max_tokens": REPLY_TOKENS, "temperature": 0})
                request = urllib.request.Request(
                    url, body.encode(), {"Authorization": "Bearer local"}
                )
                replies.append(json.load(client.open(request))["choices"][0]["message"]["content"])
            return replies
        finally:
            server.terminate()


def main() -> None:
    if sys.argv[1:] == ["--give-rewards"]:
        return give_rewards()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path, nargs="+", help="text files")
    parser.add_argument("--size", choices=SIZES, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("out/end_to_end"))
    args, overrides = parser.parse_known_args()
    out, size = args.out, SIZES[args.size]
    out.mkdir(parents=True, exist_ok=True)
    held_out = write_task(args.text, out)
    reward = shlex.join([sys.executable, __file__, "--give-rewards"])
    task = {"reward_command": reward, "max_new_tokens": REPLY_TOKENS}

    text = [f"--dataset={file}" for file in args.text]
    stages = [
        train(out / "pretrain", overrides, "modern", *text, tokenizer="bpe", **size["pretrain"])
    ]
    chat = {
        "init_from": out / "pretrain",
        "dataset": out / "chats.jsonl",
        "chat_template": "chatml",
    }
    stages.append(train(out / "chat", overrides, **chat, **size["chat"]))
    grpo = {"init_from": out / "chat", "dataset": out / "prompts.jsonl", "val_fraction": 0.25}
    stages.append(train(out / "grpo", overrides, **grpo, **task, **size["grpo"]))

    stages[0]["Held-out loss"] = figures_of(BACKSPOOL, "eval", "--json", m=out / "pretrain")["loss"]
    stages[1]["Held-out loss"] = figures_of(BACKSPOOL, "eval", "--json", m=out / "chat")["loss"]
    unseen = out / "unseen.jsonl"
    unseen.write_text(
        "".join((out / "prompts.jsonl").read_text().splitlines(True)[-len(held_out) :])
    )
    for stage in stages[1:]:
        keys = {"m": out / stage["Stage"], "task": "generate", "data": unseen}
        stage["Held-out reward"] = figures_of(BACKSPOOL, "eval", "--json", **keys, **task)["reward"]

    report = f"# From text to a served model\n\n{markdown_table(stages)}\n"
    report += "".join(f"![{s['Stage']}]({s['Stage']}/loss.svg)\n" for s in stages)
    report += "\n## The server's replies, for words that GRPO did not train on\n\n"
    for word, reply in zip(held_out, ask_server(out / "grpo", held_out[:8]), strict=False):
        report += f"    {request_for(word)}\n    {json.dumps(reply, ensure_ascii=False)}\n\n"
    (out / "report.md").write_text(report)
    print(f"{report}The report is {out}/report.md. To chat: backspool serve -m {out}/grpo")
    return None


if __name__ == "__main__":
    main()
