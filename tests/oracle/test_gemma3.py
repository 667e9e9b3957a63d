"""Gemma 3 as it is published: beside a vision tower, with its tokenizer and its chat template."""

import random
import shutil
from pathlib import Path

import gemma
import pytest
from families import (
    IDS,
    ONE_STEP,
    assert_same_logprobs,
    config_in,
    is_followed,
    load,
    make_model,
    numbers_and_switches_changed,
)
from gemma import PROCESSOR, VOCAB_SIZE, assert_carried
from llama_cpp import needs_llama_cpp
from program import HAS_MPI, MODELS, mpirun, prose, refused, row, run, shared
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


def make_seeing_model(**text):
    """The 27B model's config, with small sizes."""
    config = config_in(shared("configs/gemma-3-27b-it"))
    config["text_config"] |= TEXT | text
    config["vision_config"] |= VISION
    model = make_model(config | {"mm_tokens_per_image": 4, "eos_token_id": [1, 5]})
    Path("model/preprocessor_config.json").write_text(PROCESSOR)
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


def test_each_key_of_the_27b_models_config_is_followed_or_refused():
    make_seeing_model()
    real = config_in("model")
    text = real["text_config"]
    changes = [*numbers_and_switches_changed(text), ("tie_word_embeddings", False)]
    changes += [
        ("rope_scaling", {"rope_type": kind, "factor": 2.0}) for kind in ("linear", "dynamic")
    ]
    followed = [is_followed(real | {"text_config": text | {k: value}}, k) for k, value in changes]
    changes = [*numbers_and_switches_changed(real), ("tie_word_embeddings", False)]
    followed += [is_followed(real | {k: value}, k) for k, value in changes]
    assert followed.count(False) == 1


def add_tokenizer():
    return gemma.add_tokenizer(["<start_of_turn>", "<end_of_turn>"], "google-gemma-3-it")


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
    model = make_seeing_model(vocab_size=VOCAB_SIZE)
    gemma.assert_only_replies_count(
        model, add_tokenizer(), "<start_of_turn>model\n", "<end_of_turn>"
    )


@needs_llama_cpp
@pytest.mark.parametrize("layers", [6, 62])
def test_llama_cpp_gives_the_same_greedy_text_past_the_window(layers):
    make_seeing_model(vocab_size=VOCAB_SIZE, num_hidden_layers=layers, head_dim=8)
    gemma.assert_same_greedy_text_in_llama_cpp(add_tokenizer())


@pytest.mark.parametrize("keys", gemma.NARROW_TRAINING)
def test_it_trains_from_blocks_and_in_fp8(keys):
    gemma.assert_trains(make_seeing_model(), keys)


def test_windows_leave_under_a_quarter_of_the_27b_models_cache():
    real = shared("configs/gemma-3-27b-it")
    gib = row("info", real, block_size=32768, dtype="float32", device="cpu")["cache_gib"]
    full = 2 * 4 * 62 * 16 * 128 * 32768 / 2**30
    assert full * 10 / 62 < gib < full / 4
