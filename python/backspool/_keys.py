"""The keywords of each call, for type checkers. scripts/write_keys.py writes this file."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from backspool._settings import StrPath

Swept = Iterable[Any]


class TrainKeys(TypedDict, total=False):
    model: Literal["gpt2", "llama", "qwen3", "qwen3_moe", "qwen3_5"] | None
    n_layer: int | None
    n_head: int | None
    n_kv_head: int | None
    n_embd: int | None
    n_hidden: int | None
    head_dim: int | None
    attention_interval: int | None
    init_style: Literal["nanogpt", "modern"] | None
    bias: bool | None
    dropout: float | None
    rope_theta: float | None
    tie_embeddings: bool | None
    vocab_size: int | None
    block_size: int | None
    seed: int | None
    n_expert: int | None
    n_expert_used: int | None
    n_expert_hidden: int | None
    router_loss: float | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: StrPath | Iterable[Any] | None
    lora_train_tokens: StrPath | Iterable[Any] | None
    val_fraction: float | None
    dataset_weights: StrPath | Iterable[Any] | None
    examples_per_update: int | None
    dataset: StrPath | Iterable[Any] | None
    val_dataset: StrPath | Iterable[Any] | None
    data_format: (
        Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "uint16", "uint32"] | None
    )
    text_field: StrPath | None
    add_bos: Literal["auto", "true", "false"] | bool | None
    prompt_field: StrPath | Iterable[Any] | None
    completion_field: StrPath | None
    chat_template: StrPath | None
    trust_special_tokens: bool | None
    train_on: Literal["replies", "all"] | None
    tokenizer: StrPath | None
    batch_size: int | None
    gradient_accumulation_steps: int | None
    objective: Literal["auto", "next_token", "dpo", "distill", "grpo"] | None
    dpo_beta: float | None
    sft_weight: float | None
    distill_temperature: float | None
    num_generations: int | None
    max_new_tokens: int | None
    kl_beta: float | None
    temperature: float | None
    kl_reference: StrPath | None
    teacher: StrPath | None
    teacher_weights: Literal["auto", "float32", "bfloat16", "float16", "q8_0", "q4_0"] | None
    answer_field: StrPath | None
    reward_command: StrPath | None
    reward_timeout: float | None
    optimizer: Literal["adamw", "sgd", "adagrad", "muon"] | None
    muon_momentum: float | None
    beta1: float | None
    beta2: float | None
    eps: float | None
    weight_decay: float | None
    grad_clip: float | None
    state_dtype: Literal["float32", "bfloat16"] | None
    learning_rate: float | None
    embedding_lr: float | None
    muon_lr: float | None
    epochs: float | None
    max_tokens: float | None
    max_minutes: float | None
    max_iters: int | None
    decay_lr: bool | None
    lr_schedule: Literal["cosine", "linear", "wsd"] | None
    cooldown_fraction: float | None
    warmup_iters: int | None
    lr_decay_iters: int | None
    min_lr: float | None
    grad_keep_fraction: float | None
    init_from: StrPath | None
    m: StrPath | None
    log_interval: int | None
    eval_interval: int | None
    eval_iters: int | None
    checkpoint_interval: int | None
    keep_interval: int | None
    sample_interval: int | None
    sample_prompt: StrPath | None
    save_dtype: Literal["float32", "bfloat16", "float16"] | None
    out_dir: StrPath | None
    resume: Literal["false", "true", "auto"] | bool | None
    overwrite: bool | None
    tensorboard: bool | None
    recompute: Literal["auto", "true", "false"] | bool | None
    offload: Literal["none", "host", "nvme", "fpga"] | None
    offload_dirs: StrPath | Iterable[Any] | None
    xclbin: StrPath | None
    shard_optimizer: bool | None
    device: StrPath | None
    dtype: Literal["auto", "float32", "bfloat16", "float8"] | None
    threads: int | None
    n: int | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    base_model: StrPath | None
    base: StrPath | None
    weights: Literal["auto", "float32", "bfloat16", "float16", "q8_0", "q4_0"] | None


class SweepKeys(TypedDict, total=False):
    model: Literal["gpt2", "llama", "qwen3", "qwen3_moe", "qwen3_5"] | Swept | None
    n_layer: int | Swept | None
    n_head: int | Swept | None
    n_kv_head: int | Swept | None
    n_embd: int | Swept | None
    n_hidden: int | Swept | None
    head_dim: int | Swept | None
    attention_interval: int | Swept | None
    init_style: Literal["nanogpt", "modern"] | Swept | None
    bias: bool | Swept | None
    dropout: float | Swept | None
    rope_theta: float | Swept | None
    tie_embeddings: bool | Swept | None
    vocab_size: int | Swept | None
    block_size: int | Swept | None
    seed: int | Swept | None
    n_expert: int | Swept | None
    n_expert_used: int | Swept | None
    n_expert_hidden: int | Swept | None
    router_loss: float | Swept | None
    lora_rank: int | Swept | None
    lora_alpha: float | Swept | None
    lora_dropout: float | Swept | None
    lora_targets: StrPath | Iterable[Any] | Swept | None
    lora_train_tokens: StrPath | Iterable[Any] | Swept | None
    val_fraction: float | Swept | None
    dataset_weights: StrPath | Iterable[Any] | Swept | None
    examples_per_update: int | Swept | None
    dataset: StrPath | Iterable[Any] | Swept | None
    val_dataset: StrPath | Iterable[Any] | Swept | None
    data_format: (
        Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "uint16", "uint32"]
        | Swept
        | None
    )
    text_field: StrPath | Swept | None
    add_bos: Literal["auto", "true", "false"] | bool | Swept | None
    prompt_field: StrPath | Iterable[Any] | Swept | None
    completion_field: StrPath | Swept | None
    chat_template: StrPath | Swept | None
    trust_special_tokens: bool | Swept | None
    train_on: Literal["replies", "all"] | Swept | None
    tokenizer: StrPath | Swept | None
    batch_size: int | Swept | None
    gradient_accumulation_steps: int | Swept | None
    objective: Literal["auto", "next_token", "dpo", "distill", "grpo"] | Swept | None
    dpo_beta: float | Swept | None
    sft_weight: float | Swept | None
    distill_temperature: float | Swept | None
    num_generations: int | Swept | None
    max_new_tokens: int | Swept | None
    kl_beta: float | Swept | None
    temperature: float | Swept | None
    kl_reference: StrPath | Swept | None
    teacher: StrPath | Swept | None
    teacher_weights: (
        Literal["auto", "float32", "bfloat16", "float16", "q8_0", "q4_0"] | Swept | None
    )
    answer_field: StrPath | Swept | None
    reward_command: StrPath | Swept | None
    reward_timeout: float | Swept | None
    optimizer: Literal["adamw", "sgd", "adagrad", "muon"] | Swept | None
    muon_momentum: float | Swept | None
    beta1: float | Swept | None
    beta2: float | Swept | None
    eps: float | Swept | None
    weight_decay: float | Swept | None
    grad_clip: float | Swept | None
    state_dtype: Literal["float32", "bfloat16"] | Swept | None
    learning_rate: float | Swept | None
    embedding_lr: float | Swept | None
    muon_lr: float | Swept | None
    epochs: float | Swept | None
    max_tokens: float | Swept | None
    max_minutes: float | Swept | None
    max_iters: int | Swept | None
    decay_lr: bool | Swept | None
    lr_schedule: Literal["cosine", "linear", "wsd"] | Swept | None
    cooldown_fraction: float | Swept | None
    warmup_iters: int | Swept | None
    lr_decay_iters: int | Swept | None
    min_lr: float | Swept | None
    grad_keep_fraction: float | Swept | None
    init_from: StrPath | Swept | None
    m: StrPath | Swept | None
    log_interval: int | Swept | None
    eval_interval: int | Swept | None
    eval_iters: int | Swept | None
    checkpoint_interval: int | Swept | None
    keep_interval: int | Swept | None
    sample_interval: int | Swept | None
    sample_prompt: StrPath | Swept | None
    save_dtype: Literal["float32", "bfloat16", "float16"] | Swept | None
    out_dir: StrPath | Swept | None
    resume: Literal["false", "true", "auto"] | bool | Swept | None
    overwrite: bool | Swept | None
    tensorboard: bool | Swept | None
    recompute: Literal["auto", "true", "false"] | bool | Swept | None
    offload: Literal["none", "host", "nvme", "fpga"] | Swept | None
    offload_dirs: StrPath | Iterable[Any] | Swept | None
    xclbin: StrPath | Swept | None
    shard_optimizer: bool | Swept | None
    device: StrPath | Swept | None
    dtype: Literal["auto", "float32", "bfloat16", "float8"] | Swept | None
    threads: int | Swept | None
    n: int | Swept | None
    tensor_parallel: int | Swept | None
    pipeline_parallel: int | Swept | None
    base_model: StrPath | Swept | None
    base: StrPath | Swept | None
    weights: Literal["auto", "float32", "bfloat16", "float16", "q8_0", "q4_0"] | Swept | None


class LoadKeys(TypedDict, total=False):
    device: StrPath | None
    dtype: Literal["auto", "float32", "bfloat16", "float8"] | None
    threads: int | None
    n: int | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    base_model: StrPath | None
    base: StrPath | None
    weights: Literal["float32", "bfloat16", "float16", "q8_0", "q4_0"] | None
    max_new_tokens: int | None
    k: int | None
    max_tokens: int | None
    temperature: float | None
    temp: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: StrPath | Iterable[Any] | None
    ignore_eos: bool | None
    speculate: int | None
    system: StrPath | None
    chat_template: StrPath | None
    trust_special_tokens: bool | None
    json_schema: StrPath | Mapping[str, Any] | type | None
    regex: StrPath | None
    tools: StrPath | Iterable[Any] | None
    tool_choice: StrPath | None
    parallel_tool_calls: bool | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None


class GenerateKeys(TypedDict, total=False):
    instruct: bool | None
    pre_tokenized: bool | None
    max_new_tokens: int | None
    k: int | None
    max_tokens: int | None
    temperature: float | None
    temp: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: StrPath | Iterable[Any] | None
    ignore_eos: bool | None
    speculate: int | None
    system: StrPath | None
    chat_template: StrPath | None
    trust_special_tokens: bool | None
    json_schema: StrPath | Mapping[str, Any] | type | None
    regex: StrPath | None
    tools: StrPath | Iterable[Any] | None
    tool_choice: StrPath | None
    parallel_tool_calls: bool | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


class EvaluateKeys(TypedDict, total=False):
    data: StrPath | Iterable[Any] | None
    dataset: StrPath | Iterable[Any] | None
    data_format: (
        Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "uint16", "uint32"] | None
    )
    text_field: StrPath | None
    add_bos: Literal["auto", "true", "false"] | bool | None
    prompt_field: StrPath | Iterable[Any] | None
    completion_field: StrPath | None
    chat_template: StrPath | None
    trust_special_tokens: bool | None
    train_on: Literal["replies", "all"] | None
    task: Literal["loss", "lambada", "hellaswag", "choices", "generate"] | None
    reference: StrPath | None
    split: Literal["auto", "all", "train", "val"] | None
    limit: int | None
    context: int | None
    stride: int | None
    answer_field: StrPath | None
    reward_command: StrPath | None
    reward_timeout: float | None
    max_new_tokens: int | None
    replies: StrPath | None
    device: StrPath | None
    dtype: Literal["auto", "float32", "bfloat16", "float8"] | None
    threads: int | None
    n: int | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    base_model: StrPath | None
    base: StrPath | None
    weights: Literal["float32", "bfloat16", "float16", "q8_0", "q4_0"] | None


class ExportKeys(TypedDict, total=False):
    weights: Literal["float32", "bfloat16", "float16", "q8_0", "q4_0"] | None
    base_model: StrPath | None
    base: StrPath | None
    threads: int | None
    n: int | None
