"""An exported model chats in llama.cpp and in Ollama as it does here."""

import json
from pathlib import Path

import pytest
from chats import turns
from llama_cpp import needs_llama_cpp, serving
from ollama import Ollama, needs_ollama
from program import refused, row, run, shared

gguf = pytest.importorskip("gguf")
torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
tk = pytest.importorskip("tokenizers")

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}{{ pad_token }}{{ m.content }}<turn>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SYSTEM = [{"role": "system", "content": 'Be "brief" {{ .Prompt }}.'}]
PUBLIC = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def make_model(family="llama", template=TEMPLATE, around="$A", says="ok<turn>", **generation):
    """Saves a model of bytes that answers a prompt's last colon with `says`, and then with z's.

    Its blocks add nothing, so each token decides the next. `<turn>` is added, but is not special.
    """
    alphabet = sorted(tk.pre_tokenizers.ByteLevel.alphabet())
    vocab = {c: i for i, c in enumerate([*alphabet, "qq"])}
    inner = tk.Tokenizer(tk.models.BPE(vocab, [("q", "q")]))
    inner.pre_tokenizer = tk.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tk.decoders.ByteLevel()
    inner.add_tokens(["<turn>"])
    inner.add_special_tokens(specials := ["<s>", "</s>", "<pad>", "<a>", "<b>"])
    ids = [(token, inner.token_to_id(token)) for token in specials]
    inner.post_processor = tk.processors.TemplateProcessing(around, None, ids)
    names = {"eos_token": "</s>", "pad_token": "<pad>"}
    names |= {"bos_token": "<s>"} if "<s>" in around else {}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **names)
    tokenizer.save_pretrained("model")

    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = hf.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **ends)
    model = hf.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(weight.dim() == 1)
    table, head = model.model.embed_tokens.weight, model.lm_head.weight
    table[:, 0] = head[vocab["z"], 0] = 1
    chain = inner.encode(":" + says, add_special_tokens=False).ids
    for axis, (token, following) in enumerate(zip(chain, chain[1:], strict=False), 1):
        table[token, axis] = head[following, axis] = 4
    model.save_pretrained("model")
    Path("model/generation_config.json").write_text(json.dumps(generation))
    return tokenizer


def export():
    return run("export", m="model", o="model.gguf").err


def create(ollama):
    ollama.command("create", "mine", "-f", "model.Modelfile")


def our_reply():
    return row("sample", "--instruct", m="model", p="Hi", k=9, temperature=0, device="cpu")


@needs_llama_cpp
@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>"])
def test_llama_cpp_has_our_prompt_and_hides_the_end_of_the_turn(around):
    make_model(around=around, template="\n" + TEMPLATE if around == "$A" else TEMPLATE)
    export()
    ours = our_reply()
    chat = {"messages": turns("Hi"), "temperature": 0, "max_tokens": 9}
    with serving("model.gguf") as ask:
        prompt = ask("/apply-template", **chat)["prompt"]
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ours["prompt_ids"]
        (reply,) = ask("/v1/chat/completions", **chat)["choices"]
        plain = ask("/tokenize", content="Hi", add_special=True)["tokens"]
    assert (reply["message"]["content"], reply["finish_reason"]) == (ours["text"], "stop")
    assert ours["text"] == "ok"
    assert plain == row("sample", m="model", p="Hi", k=1)["prompt_ids"]


@needs_llama_cpp
@pytest.mark.parametrize(
    "own", [{}, {"temperature": 0.5, "top_k": 0, "min_p": 0.25, "repetition_penalty": 1.5}]
)
def test_llama_cpp_has_our_sampling_defaults(own):
    make_model(**own)
    export()
    assert gguf.GGUFReader("model.gguf").fields["general.name"].contents() == "model"
    with serving("model.gguf") as ask:
        used = ask("/completion", prompt="a", n_predict=1)["generation_settings"]
    expected = {"temperature": 0.8, "top_k": 200, "top_p": 1, "min_p": 0} | own
    expected["repeat_penalty"] = expected.pop("repetition_penalty", 1)
    assert {key: used[key] for key in expected} == pytest.approx(expected)
    assert used["repeat_last_n"] == 4096
    assert used["samplers"] == ["penalties", "temperature", "top_k", "top_p", "min_p"]


def test_what_cannot_travel_is_named():
    keys = {"stop_strings": ["k", '"""'], "max_new_tokens": 5, "suppress_tokens": [3]}
    keys["repetition_penalty"] = 1.1
    make_model("qwen3", **keys)
    notes = export()
    for words in [*keys, "its usual tokenizer", '"""']:
        assert words in notes


def test_a_modelfile_is_never_overwritten():
    make_model()
    export()
    Path("model.gguf").unlink()
    export()  # It would be the same.
    Path("model.gguf").unlink()
    Path("model.Modelfile").write_text("my own")
    refused("model.Modelfile already exists", "export", m="model", o="model.gguf")
    assert Path("model.Modelfile").read_text() == "my own" and not Path("model.gguf").exists()


@needs_ollama
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("around", ["$A", "<s> $A </s>"])
def test_ollama_has_our_prompt_and_stops(ollama, family, around):
    make_model(family, around=around)
    export()
    create(ollama)
    ours, theirs = our_reply(), ollama.chat(turns("Hi"), {"temperature": 0, "num_predict": 9})
    assert (theirs["message"]["content"], theirs["done_reason"]) == (ours["text"], "stop")
    assert theirs["prompt_eval_count"] == len(ours["prompt_ids"])


@needs_ollama
@pytest.mark.parametrize(
    ("says", "generation", "expected"),
    [
        ("ok<b>", {"eos_token_id": [261, 262]}, "ok"),
        ('ok" x', {"stop_strings": ['" x']}, "ok"),
        ("ok", {"max_new_tokens": 4}, "okzz"),
    ],
)
def test_ollama_has_the_models_other_ends(ollama, says, generation, expected):
    make_model(says=says, do_sample=False, **generation)
    export()
    create(ollama)
    assert ollama.command("run", "mine", "Hi").strip() == expected
    assert row("sample", "--instruct", m="model", p="Hi")["text"] == expected


@needs_ollama
@pytest.mark.parametrize("name", PUBLIC)
def test_ollama_renders_public_templates(ollama, name):
    template = shared(f"chat_templates/{name}.jinja").read_text()
    tokenizer = make_model(template=template, around="<s> $A")
    assert "chat template" not in export().replace("BOS that the chat template lacks", "")
    create(ollama)
    for length in [1, 3, 5]:
        for system in [[], SYSTEM]:
            messages = system + turns(*["a\\b", "Déjà vu", "c", "d\ne", "f"][:length])
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            assert ollama.prompt_for(messages) == text.removeprefix("<s>")


def test_a_template_that_ollama_cannot_follow_is_named():
    make_model(template="{% for m in messages %}{{ loop.index }}{{ m.content }}{% endfor %}")
    assert "Ollama's prompt will differ" in export()
