"""Chat templates, against transformers."""

import json
from pathlib import Path

import pytest
from chats import CHATS, MISTAKES, TEMPLATES, TOOLS, VARIABLES, turns
from program import attempt, refused, row, run, shared

hf = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")


@pytest.fixture
def tokenizer():
    """Of bytes, and saved in `model`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    extra = {"image_token": "<image>"}
    made = hf.PreTrainedTokenizerFast(tokenizer_object=inner, extra_special_tokens=extra, **names)
    made.save_pretrained("model")
    return made


def theirs(tokenizer, chat, **keys):
    variables = {"add_generation_prompt": True} | chat
    messages = variables.pop("messages")
    return tokenizer.apply_chat_template(messages, tokenize=False, **variables, **keys)


def ours(chat, **keys):
    text = json.dumps(chat).encode()
    return attempt("tokenize", "--render", m="model", messages="-", input=text, **keys)


def test_the_language(tokenizer):
    for source in TEMPLATES:
        Path("own.jinja").write_bytes(source.encode())
        result = ours(VARIABLES, chat_template="own.jinja")
        assert result.out == theirs(tokenizer, VARIABLES, chat_template=source), result.err


def test_mistakes_are_refused(tokenizer):
    Path("chat.json").write_text(json.dumps(VARIABLES))
    for source, words in MISTAKES.items():
        with pytest.raises(Exception, match="."):
            theirs(tokenizer, VARIABLES, chat_template=source)
        Path("own.jinja").write_text(source)
        refused(words, "tokenize", m="model", messages="chat.json", chat_template="own.jinja")


def test_public_templates(tokenizer):
    files = sorted(shared("chat_templates").glob("*.jinja"))
    rendered = 0
    for file in files:
        for name, chat in CHATS.items():
            result = ours(chat, chat_template=file)
            try:
                expected = theirs(tokenizer, chat, chat_template=file.read_text())
            except Exception:
                assert result.returncode == 2, (file.name, name)
            else:
                assert result.out == expected, (file.name, name, result.err)
                rendered += 1
    assert rendered > len(files) * len(CHATS) * 0.75


def test_a_final_message_is_continued(tokenizer):
    files = sorted(shared("chat_templates").glob("*.jinja"))
    chat = {"messages": turns("Hi", "Yes", "Why?", "It is\u00a0 "), "continue_final_message": True}
    rendered = 0
    for file in files:
        result = ours(chat, chat_template=file)
        try:
            whole = chat | {"add_generation_prompt": False}
            expected = theirs(tokenizer, whole, chat_template=file.read_text())
        except Exception:
            assert result.returncode == 2, file.name
        else:
            assert result.out == expected, (file.name, result.err)
            rendered += 1
    assert rendered > len(files) * 0.75


USUAL = "{{ bos_token, eos_token, pad_token, unk_token, image_token, messages[0].content }}"
NAMED = [
    {"name": "tool_use", "template": "{{ tools | tojson }}"},
    {"name": "default", "template": USUAL},
]


@pytest.mark.parametrize(
    ("listed", "files"),
    [
        (USUAL, {}),
        (NAMED, {}),
        ("outdated", {"chat_template.jinja": USUAL}),
        (None, {"chat_template.jinja": USUAL, "additional_chat_templates/tool_use.jinja": "T"}),
    ],
    ids=["config", "list", "file", "folder"],
)
@pytest.mark.usefixtures("tokenizer")
def test_templates_are_found_and_saved(listed, files):
    config = Path("model/tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": listed}))
    for name, text in files.items():
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text(text)
    Path("text.txt").write_text("text")
    run("prepare", "text.txt", tokenizer="model", o="saved")
    for chat in [{"messages": turns("Hi")}, {"messages": turns("Hi"), "tools": TOOLS}]:
        Path("chat.json").write_text(json.dumps(chat))
        original, saved = map(hf.AutoTokenizer.from_pretrained, ["model", "saved"])
        expected = theirs(original, chat)
        assert ours(chat).out == expected == theirs(saved, chat)
        ids = row("tokenize", m="saved", messages="chat.json")["ids"]
        assert ids == original.encode(expected, add_special_tokens=False)
