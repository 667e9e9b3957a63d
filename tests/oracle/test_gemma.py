"""Gemma 3 as it is published: beside a vision tower, with its tokenizer and its chat template."""

import json
import random
import shutil
from pathlib import Path

import pytest
from chats import turns, write_records
from families import IDS, ONE_STEP, assert_same_logprobs, config_in, load, make_model
from llama_cpp import needs_llama_cpp, serving
from program import (
    HAS_MPI,
    MODELS,
    metrics,
    mpirun,
    prose,
    refused,
    row,
    run,
    shared,
    stand_in_cards,
)
from vocabularies import END, encode_each, random_text

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
tk = pytest.importorskip("tokenizers")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

TEXT = {"vocab_size": 37, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4}
TEXT |= {"query_pre_attn_scalar": 12, "max_position_embeddings": 256}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28}
PROCESSOR = '{"image_seq_length": 4}'


def make_seeing_model(**text):
    """The 27B model's config, with small sizes."""
    config = config_in(shared("configs/gemma-3-27b-it"))
    config["text_config"] |= TEXT | text
    config["vision_config"] |= VISION
    model = make_model(config | {"mm_tokens_per_image": 4, "eos_token_id": [1, 5]})
    Path("model/preprocessor_config.json").write_text(PROCESSOR)
    return model


def tensors_in(folder):
    return safetensors.load(Path(folder, "model.safetensors").read_bytes())


def assert_carried(folder):
    before, after = tensors_in("model"), tensors_in(folder)
    assert before.keys() == after.keys()
    others = [name for name in before if "language_model" not in name]
    assert len(others) > 10
    for name in others:
        assert after[name].dtype == before[name].dtype
        assert after[name].equal(before[name])
    assert Path(folder, "preprocessor_config.json").read_text() == PROCESSOR
    assert config_in(folder)["vision_config"] == config_in("model")["vision_config"]
    model = load(folder)
    assert isinstance(model, hf.Gemma3ForConditionalGeneration)
    return model


@pytest.mark.parametrize("has_newer_names", [False, True])
def test_the_vision_tower_goes_through_training_and_a_resume(has_newer_names):
    model = make_seeing_model()
    if has_newer_names:
        state = {name: p.detach().bfloat16() for name, p in model.named_parameters()}
        safetensors.save_file(state, "model/model.safetensors", {"format": "pt"})
    assert_same_logprobs("model", model)
    assert "no place" not in run("train", init_from="model", **ONE_STEP).err
    ranks = {"prefix": mpirun(2), "tensor_parallel": 2} if HAS_MPI and has_newer_names else {}
    run("train", init_from="model", resume=True, **ONE_STEP | {"max_iters": 2}, **ranks)
    trained = assert_carried("out/last")
    assert not trained(IDS).logits.allclose(model(IDS).logits, atol=1e-3)
    assert_same_logprobs("out/last", trained)


def test_an_adapter_of_the_text_model_loads_in_peft_and_merges(recwarn):
    make_seeing_model()
    run("train", init_from="model", lora_rank=4, **ONE_STEP | {"max_iters": 3})
    adapted = peft.PeftModel.from_pretrained(load("model"), "out/last").eval()
    assert not [w for w in recwarn if "missing" in str(w.message)]
    assert not [
        name for name, _ in adapted.named_parameters() if "vision" in name and "lora" in name
    ]
    assert_same_logprobs("out/last", adapted)
    assert Path("out/last/preprocessor_config.json").exists()
    run("export", m="out/last", o="merged")
    assert config_in("merged")["dtype"] == "float32", "float16 would overflow"
    torch.testing.assert_close(
        assert_carried("merged")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0
    )


def test_a_merge_that_would_lose_the_towers_adapter_is_refused():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(make_seeing_model(), config).eval()
    adapted.save_pretrained("adapter")
    assert_same_logprobs("adapter", adapted)
    refused("vision_tower", "export", m="adapter", o="merged")


def add_tokenizer():
    """In Gemma's form. Its merges may span words, as some of Gemma's do."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", END]
    learner = tk.Tokenizer(tk.models.BPE())
    learner.normalizer = tk.normalizers.Replace(" ", "▁")
    first = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tk.trainers.BpeTrainer(vocab_size=330, special_tokens=first, show_progress=False)
    learner.train_from_iterator([prose(300)], trainer)
    bpe = json.loads(learner.to_str())["model"]
    tokenizer = hf.GemmaTokenizer(
        bpe["vocab"],
        [tuple(merge) for merge in bpe["merges"]],
        extra_special_tokens=specials[4:],
        add_bos_token=True,
        chat_template=shared("chat_templates/google-gemma-3-it.jinja").read_text(),
    )
    tokenizer.save_pretrained("model")
    return hf.AutoTokenizer.from_pretrained("model")


@pytest.mark.parametrize("has_config", [True, False])
def test_the_tokenizer_is_built_as_gemmas_class_builds_it(has_config):
    shutil.copytree(MODELS / "gemma3", "model")
    tokenizer = add_tokenizer()
    if not has_config:  # The class then comes from the family, and overrides the file's stages.
        Path("model/tokenizer_config.json").unlink()
        inner = tk.Tokenizer.from_file("model/tokenizer.json")
        inner.normalizer, inner.pre_tokenizer = None, tk.pre_tokenizers.Metaspace()
        inner.save("model/tokenizer.json")
        tokenizer = hf.AutoTokenizer.from_pretrained("model")
    texts = [prose(9, seed) + random_text(random.Random(seed)) for seed in range(200)]
    texts += ["<mask> the<eos>"]
    ours = encode_each("model", texts, tokenizer.convert_tokens_to_ids(END))
    assert ours == tokenizer(texts, add_special_tokens=False)["input_ids"]
    result = run("tokenize", m="model", p=" the cat")
    assert list(map(int, result.out.split())) == tokenizer(" the cat")["input_ids"]
    assert "note" not in result.err


def test_only_the_models_turns_count_and_an_image_is_refused():
    model = make_seeing_model(vocab_size=336)
    tokenizer = add_tokenizer()
    chat = [{"role": "system", "content": "a dog"}, *turns("the cat", "sat on", "and", "ran")]
    write_records("chats.jsonl", [{"messages": chat}])
    ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"])
    losses = torch.nn.functional.cross_entropy(
        model(ids[None, :-1]).logits[0], ids[1:], reduction="none"
    )
    counted = []
    for reply in (2, 4):
        prompt = tokenizer.apply_chat_template(chat[:reply], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        end = ids.tolist().index(tokenizer.convert_tokens_to_ids("<end_of_turn>"), start)
        counted += losses[start - 1 : end].tolist()
    scores = row("eval", m="model", data="chats.jsonl")
    assert scores["tokens"] == len(counted)
    assert scores["loss"] == pytest.approx(sum(counted) / len(counted), abs=1e-4)

    parts = [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "the cat"}]
    write_records("chats.jsonl", [{"messages": turns(parts, "sat")}])
    refused("image", "eval", m="model", data="chats.jsonl")


@needs_llama_cpp
@pytest.mark.parametrize("layers", [6, 62])
def test_llama_cpp_gives_the_same_greedy_text_past_the_window(layers):
    make_seeing_model(vocab_size=336, num_hidden_layers=layers, head_dim=8)
    add_tokenizer()
    run("export", m="model", o="model.gguf", weights="float32")
    prompt = "the cat sat on a dog, é"
    banned = list(range(263))  # Stop tokens, and bytes that would not be UTF-8.
    Path("model/generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    keys = {"temperature": 0, "n_probs": 1, "logit_bias": [[token, False] for token in banned]}
    ours = row("sample", m="model", p=prompt, k=12, temperature=0, dtype="float32")
    with serving("model.gguf") as ask:
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ours["prompt_ids"]
        theirs = ask("/completion", prompt=prompt, n_predict=12, **keys)
    drawn = theirs["completion_probabilities"]
    assert [token["id"] for token in drawn] == ours["ids"]
    assert [token["logprob"] for token in drawn] == pytest.approx(ours["logprobs"], abs=0.01)


@pytest.mark.parametrize("keys", [{"weights": "q8_0", "lora_rank": 4}, {"dtype": "float8"}])
def test_it_trains_from_blocks_and_in_fp8(keys):
    if "dtype" in keys:  # The CPU's reference of the kernels, behind an imitation of a card.
        keys = keys | {"device": "cuda", "env": stand_in_cards("f")}
    expected = make_seeing_model()(IDS, labels=IDS).loss.item()
    run("train", init_from="model", learning_rate=3e-3, **ONE_STEP | {"max_iters": 4} | keys)
    losses = metrics("out", "loss")
    assert losses[0] == pytest.approx(expected, rel=0.05)
    assert losses[-1] < losses[0] - 0.2
