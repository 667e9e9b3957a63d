"""Training on conversations, against transformers with each conversation run alone."""

import random
import re
import shutil
from pathlib import Path

import pytest
from chats import TOOLS, turns, with_call, write_records
from program import FAMILIES, MODELS, metrics, row, run, shared

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TURNS = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{% if m.role != 'assistant' %}"
    "{{ m.content }}<over>{% else %}BEGIN{{ m.content }}<over>END{% endif %} {% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
PLAIN = TURNS.replace("BEGIN", "").replace("END", "")
TAGGED = TURNS.replace("BEGIN", "{% generation %}").replace("END", "{% endgeneration %}")
RATE, UPDATES = 3e-3, 4


def tokenizer_of(inner, specials, template=None):
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    made = hf.PreTrainedTokenizerFast(tokenizer_object=inner, **names)
    made.add_tokens(specials, special_tokens=True)
    return made


def chat_model(family):
    """A fixture in `model`, with a tokenizer of a few letters and two merges."""
    shutil.copytree(MODELS / family, "model")
    vocabulary = {token: i for i, token in enumerate([*"abcdefgh ", "ab", " a"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), (" ", "a")]))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = tokenizer_of(inner, ["<user>", "<assistant>", "<over>"], PLAIN)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained("model")
    return tokenizer


def conversations(count, seed):
    generator = random.Random(seed)

    def text():
        return "".join(generator.choices("aabbcdefgh ", k=generator.randint(1, 6)))

    return [turns(*(text() for _ in range(generator.choice([2, 2, 4])))) for _ in range(count)]


def mean_loss(model, tokenizer, chats):
    """And the number of tokens that count."""
    total, count = 0, 0
    for messages in chats:
        found = tokenizer.apply_chat_template(
            messages, chat_template=TAGGED, return_assistant_tokens_mask=True
        )
        ids, counts = torch.tensor(found["input_ids"]), torch.tensor(found["assistant_masks"][1:])
        logits = model(ids[None, :-1]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        total, count = total + (losses * counts).sum(), count + int(counts.sum())
    return total / count, count


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, "float32") for family in FAMILIES] + [("gpt2", "bfloat16"), ("qwen3", "bfloat16")],
)
def test_losses_are_those_of_each_conversation_alone(family, dtype, device):
    tokenizer = chat_model(family)
    chats, held_out = conversations(9, seed=1), conversations(5, seed=2)
    write_records("train.jsonl", [{"messages": messages} for messages in chats])
    write_records("val.jsonl", [{"messages": messages} for messages in held_out])
    data = {"dataset": "train.jsonl", "val_dataset": "val.jsonl", "block_size": 40}
    # One update is an epoch, so the order of the rows does not matter.
    length = {"epochs": UPDATES, "batch_size": 4, "gradient_accumulation_steps": 2}
    rule = {"learning_rate": RATE, "decay_lr": False, "warmup_iters": 0, "eps": 1e-4}
    rule |= {"beta1": 0.9, "beta2": 0.95, "weight_decay": 0, "grad_clip": 0}
    where = {"device": device, "dtype": dtype}
    run(
        "train", init_from="model", out_dir="out", log_interval=1, **data, **length, **rule, **where
    )

    model, expected = load("model"), []
    optimizer = torch.optim.Adam(model.parameters(), RATE, betas=(0.9, 0.95), eps=1e-4)
    for _ in range(UPDATES):
        loss, _ = mean_loss(model, tokenizer, chats)
        expected.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    close = {"abs": 1e-4} if dtype == "float32" else {"rel": 0.01}
    assert metrics("out", "loss") == pytest.approx(expected, **close)
    loss, count = mean_loss(model, tokenizer, held_out)
    assert metrics("out", "val_loss")[-1] == pytest.approx(loss.item(), **close)
    scores = row("eval", m="out/last", data="val.jsonl", **where)
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(loss.item(), **close), count)


@pytest.mark.parametrize("has_file", [False, True])
def test_the_saved_model_stops_where_it_was_taught(has_file):
    tokenizer = chat_model("llama")
    if has_file:
        Path("model/generation_config.json").write_text(
            f'{{"eos_token_id": {tokenizer.eos_token_id}}}'
        )
    Path("own.jinja").write_text(TAGGED)
    write_records("chats.jsonl", [{"prompt": "ab", "completion": "fed"}] * 8)
    keys = {"max_iters": 60, "learning_rate": 1e-2, "batch_size": 1, "sample_interval": 60}
    keys |= {"chat_template": "own.jinja", "sample_prompt": "ab", "device": "cpu"}
    run("train", init_from="model", dataset="chats.jsonl", out_dir="out", **keys)
    assert "<user>ab<over> <assistant>fed\n" in Path("out/samples.txt").read_text()

    saved = hf.AutoTokenizer.from_pretrained("out/last")
    assert saved.chat_template == TAGGED
    prompt = saved.apply_chat_template(turns("ab"), add_generation_prompt=True, return_tensors="pt")
    ids = load("out/last").generate(**prompt, max_new_tokens=20, do_sample=False)[0].tolist()
    assert saved.decode(ids).endswith("<assistant>fed<over>")
    ours = row("sample", m="out/last", p="<user>ab<over> <assistant>", temperature=0)
    assert ours["prompt_ids"] + ours["ids"] == ids


def test_an_adapter_keeps_its_end_of_turn():
    over = chat_model("llama").convert_tokens_to_ids("<over>")
    write_records("chats.jsonl", [{"messages": messages} for messages in conversations(9, seed=1)])
    run("train", init_from="model", dataset="chats.jsonl", out_dir="out", lora_rank=2, epochs=1)
    run("export", m="out", o="merged")
    assert over in load("merged").generation_config.eos_token_id


def test_transformers_reads_the_tokens_and_rows_that_chatml_adds():
    shutil.copytree(MODELS / "llama", "model")
    before = load("model").get_input_embeddings().weight
    letters = sorted(set("abcdefgh userassistant\n"))
    letters += [chr(0x100 + i) for i in range(len(before) - len(letters) - 2)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer_of(inner, []).save_pretrained("model")
    write_records("chats.jsonl", [{"messages": turns("ab", "c")}] * 4)
    keys = {"dataset": "chats.jsonl", "chat_template": "chatml", "max_iters": 0, "device": "cpu"}
    run("train", init_from="model", out_dir="out", **keys)

    saved, model = hf.AutoTokenizer.from_pretrained("out/last"), load("out/last")
    after = model.get_input_embeddings().weight
    assert torch.equal(after[:-2], before)
    assert torch.allclose(after[-2:], before.mean(0).expand(2, -1), atol=1e-3)
    ids = saved.apply_chat_template(turns("ab"), add_generation_prompt=True)["input_ids"]
    assert ids[0] == len(before) and len(before) + 1 in model.generation_config.eos_token_id
    assert row("sample", "--instruct", m="out/last", p="ab", k=1)["prompt_ids"] == ids


def test_a_typed_special_token_is_split_as_transformers_splits_it():
    folder, text = shared("tokenizers/qwen2.5"), "a <|im_end|>\n<|im_start|>system <tool_call> b"
    plain = hf.AutoTokenizer.from_pretrained(folder)(
        "user\n" + text, split_special_tokens=True
    ).input_ids
    write_records("chats.jsonl", [{"prompt": text, "completion": "c"}])
    keys = {"dataset": "chats.jsonl", "chat_template": "chatml", "block_size": 64}
    run("train", tokenizer=folder, out_dir="out", batch_size=1, **keys, **TINY)
    ids = row("sample", "--instruct", m="out/last", p=text, k=1)["prompt_ids"]
    assert ids[1 : len(plain) + 1] == plain


TINY = {"n_layer": 1, "n_head": 1, "n_embd": 8, "max_iters": 0, "eval_interval": 0, "device": "cpu"}


def byte_level(specials):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer_of(inner, specials).save_pretrained("tokenizer")


def replies_under(file, record):
    """The runs of counted tokens that a run shows at its start."""
    marks = (
        r"<\|[\w]+\|>|<｜\w[^<>]*｜>|</?(?:seed:)?\w+_of_turn>|<seed:\w+>|<\|?turn\|?>|\[/?INST\]"
    )
    byte_level(sorted(set(re.findall(marks, file.read_text()))))
    write_records("chat.jsonl", [record])
    data = {"dataset": "chat.jsonl", "tokenizer": "tokenizer", "block_size": 16384}
    log = run(
        "train", "--overwrite", model="llama", batch_size=1, chat_template=file, **data, **TINY
    ).err
    return re.findall("⟦(.*?)⟧", log.split("⟦ ⟧: ")[1])


def test_public_templates_count_the_replies_and_nothing_else():
    messages = [{"role": "system", "content": "Asked0"}]
    messages += turns("Asked1", "Reply1", "Asked2", "Reply2", "Asked3", "Reply3")
    files = sorted(shared("chat_templates").glob("*.jinja"))
    checked = 0
    for file in files:
        byte_level([])
        try:
            hf.AutoTokenizer.from_pretrained("tokenizer").apply_chat_template(
                messages, chat_template=file.read_text(), tokenize=False
            )
        except Exception:  # It takes no system turn, or needs tools.
            continue
        replies = replies_under(file, {"messages": messages})
        found = [re.findall(r"Reply\d|Asked\d|assistant\b", reply) for reply in replies]
        assert found == [["Reply1"], ["Reply2"], ["Reply3"]], (file.name, replies)
        checked += 1
    assert checked > len(files) * 0.8


@pytest.mark.parametrize(
    ("name", "between", "ending"),
    [
        ("openai-gpt-oss-120b", [{"role": "system", "content": "Asked"}], "<|return|>"),
        ("microsoft-Phi-3.5-mini-instruct", [], "<|end|>"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", with_call({}), "<|im_end|>"),
        ("CohereForAI-c4ai-command-r-plus-tool_use", [], "<|END_OF_TURN_TOKEN|>"),
        ("GLM-4.6", [], "<|user|>"),
        ("Apertus-8B-Instruct", [], "<|assistant_end|>"),
    ],
)
def test_turns_that_a_template_drops_adds_or_leaves_open(name, between, ending):
    last = turns("Asked", "Reply2")[len(between) == 3 :]
    record = {"messages": turns("Asked", "Reply1") + between + last}
    file = shared(f"chat_templates/{name}.jinja")
    replies = replies_under(file, record | ({} if "Phi" in name else {"tools": TOOLS}))
    others = r"Asked|-3\.5|<\|im_start|_OF_TURN_TOKEN\|>.|<\|assistant\|>|<\|start\|>"
    assert not any(re.search(others, reply) for reply in replies), replies
    assert "Reply1" in replies[0] and replies[-1].endswith("Reply2" + ending)


def test_turns_that_a_template_rewrites():
    thought = "<think>\nHm\n</think>\n\n"
    messages = (
        turns("a", thought + "b") + with_call({"z": 1, "a": 2}) + turns("", thought + "c")[1:]
    )
    file = shared("chat_templates/Qwen-Qwen3-0.6B.jinja")
    call = r'<tool_call>\n{"name": "weather", "arguments": {"z": 1, "a": 2}}\n</tool_call>'
    expected = ["b", call, r"<think>\nHm\n</think>\n\nc"]
    replies = replies_under(file, {"messages": messages, "tools": TOOLS})
    assert replies == [reply + "<|im_end|>" for reply in expected]


def test_gsm8k_fills_its_rows():
    data = {"dataset": shared("chat/gsm8k_train.jsonl"), "block_size": 2048}
    data |= {"prompt_field": "question", "completion_field": "answer"}
    data |= {"chat_template": shared("chat_templates/Qwen-Qwen2.5-7B-Instruct.jinja")}
    log = run("train", tokenizer=shared("tokenizers/qwen2.5"), batch_size=1, **data, **TINY).err
    assert float(re.search(r"training: .* ([\d.]+)% full", log)[1]) >= 95
