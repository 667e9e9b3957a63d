"""Three updates of each objective against its formula in PyTorch, in loss and gradient norm."""

import copy

import pytest
from feedback import BY_LENGTH, pairs, python_command, read_records, sums, user, write_records
from program import MODELS, metrics, row, run

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

RUN = {"val_fraction": 0, "log_interval": 1, "eval_interval": 0, "out_dir": "out", "max_iters": 3}
RUN |= {"learning_rate": 1e-3, "decay_lr": False, "eps": 1e-5, "weight_decay": 0}
RUN |= {"dtype": "float32", "examples_per_update": 6}


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def start_of(student, kind):
    """The folder to start from, and its model. An adapter already changes its base."""
    if kind == "whole":
        return student, load(student)
    torch.manual_seed(0)
    if kind == "capped":  # A random Gemma 4, with the student's tokenizer.
        own = hf.AutoConfig.from_pretrained(student)
        keys = {"vocab_size": own.vocab_size, "vocab_size_per_layer_input": own.vocab_size}
        keys |= {"eos_token_id": own.eos_token_id, "max_position_embeddings": 96}
        config = hf.AutoConfig.from_pretrained(
            MODELS / "gemma4_small", initializer_range=0.2, **keys
        )
        hf.AutoModelForCausalLM.from_config(config).save_pretrained("capped")
        hf.AutoTokenizer.from_pretrained(student).save_pretrained("capped")
        return "capped", copy.deepcopy(load("capped"))  # Mapped weights round unlike their copies.
    model = peft.get_peft_model(load(student), peft.LoraConfig(r=4, target_modules="all-linear"))
    for name, p in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(p, std=0.02)
    model.save_pretrained("adapter")
    return "adapter", model.eval()


def encoded(student, prompt, reply):
    tokenizer = hf.AutoTokenizer.from_pretrained(student)
    text = tokenizer.apply_chat_template([user(prompt)], tokenize=False, add_generation_prompt=True)
    return [
        tokenizer.encode(part, add_special_tokens=False) for part in (text, reply + "<|im_end|>")
    ]


def logits_of(model, prompt, reply):
    return model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]


def logprobs_of(model, prompt, reply, temperature=1):
    logs = (logits_of(model, prompt, reply) / temperature).log_softmax(-1)
    return logs[range(len(reply)), reply]


def check_updates(model, loss_at):
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, betas=(0.9, 0.95), eps=1e-5, weight_decay=0)
    losses, norms = [], []
    for step in range(3):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1).item())
        optimizer.step()
        losses.append(loss.item())
    assert min(norms) > 1e-3
    assert metrics("out", "loss") == pytest.approx(losses, abs=1e-4)
    assert metrics("out", "grad_norm") == pytest.approx(norms, rel=1e-3)


def replies_at(step):
    return [line for line in read_records("out/rollouts.jsonl") if line["iter"] == step]


@pytest.mark.parametrize(("kind", "sft_weight"), [("whole", 0), ("adapter", 0.5), ("capped", 0)])
def test_dpo(talkers, kind, sft_weight, device):
    start, model = start_of(talkers[0], kind)
    reference, data = copy.deepcopy(model), write_records("pairs.jsonl", pairs(6))
    keys = {"dpo_beta": 0.3, "sft_weight": sft_weight, "batch_size": 4, "device": device}
    run("train", init_from=start, dataset=data, **keys, **RUN)
    sides = [
        [encoded(talkers[0], p["prompt"], p[s]) for p in pairs(6)] for s in ("chosen", "rejected")
    ]

    def preferences(model):
        chosen, rejected = ([logprobs_of(model, *side) for side in each] for each in sides)
        gaps = [c.sum() - r.sum() for c, r in zip(chosen, rejected, strict=True)]
        return torch.stack(gaps), -torch.cat(chosen).mean()

    before, margins = preferences(reference)[0].detach(), []

    def loss_at(_):
        now, cross_entropy = preferences(model)
        margins.append(0.3 * (now - before))
        return -torch.nn.functional.logsigmoid(margins[-1]).mean() + sft_weight * cross_entropy

    check_updates(model, loss_at)
    means = [m.mean().item() for m in margins]
    assert metrics("out", "reward_margin") == pytest.approx(means, abs=1e-4)
    wins = [(m > 0).float().mean().item() for m in margins]
    assert metrics("out", "reward_accuracy") == pytest.approx(wins)
    now = preferences(model)[0]
    for keys, gaps in [({}, now), ({"reference": start}, now - before)]:
        scores = row("eval", m="out", data=data, device=device, **keys)
        assert scores["reward_accuracy"] == pytest.approx((gaps > 0).float().mean().item())


@pytest.mark.parametrize(
    ("kind", "temperature", "kl_beta"),
    [("whole", 1, 0), ("whole", 1.3, 2), ("adapter", 0.8, 2), ("capped", 1.3, 2)],
)
def test_grpo(talkers, kind, temperature, kl_beta, device):
    start, model = start_of(talkers[0], kind)
    reference = copy.deepcopy(model)
    keys = {"num_generations": 3, "max_new_tokens": 7, "batch_size": 3, "device": device}
    keys |= {"temperature": temperature, "kl_beta": kl_beta}
    keys |= {
        "dataset": write_records("sums.jsonl", sums(8)),
        "reward_command": python_command(BY_LENGTH),
    }
    run("train", init_from=start, **keys, **RUN)

    def loss_at(step):
        replies = replies_at(step)
        assert [line["reward"] for line in replies] == [len(line["text"]) for line in replies]
        rewards = torch.tensor([line["reward"] for line in replies]).view(-1, 3)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (
            rewards.std(1, keepdim=True) + 1e-4
        )
        terms = []
        for line, advantage in zip(replies, advantages.flatten(), strict=True):
            own = logprobs_of(model, line["prompt_ids"], line["ids"], temperature)
            assert line["logprobs"] == pytest.approx(own.tolist(), abs=1e-3)
            gap = (
                logprobs_of(reference, line["prompt_ids"], line["ids"], temperature).detach() - own
            )
            divergence = (gap.exp() - gap - 1) * (own - own.detach()).exp()
            terms.append(-advantage * own + kl_beta * divergence)
        return torch.cat(terms).mean()

    check_updates(model, loss_at)
    assert max(metrics("out", "logprob_gap")) < 1e-4
    assert [len(replies_at(step)) for step in range(3)] == [18, 6, 18]
    first = replies_at(0)
    assert first[0]["prompt_ids"] in [encoded(talkers[0], s["prompt"], "")[0] for s in sums(8)]
    assert metrics("out", "reward")[0] == pytest.approx(sum(r["reward"] for r in first) / 18)
    assert metrics("out", "reply_tokens")[0] == pytest.approx(
        sum(len(r["ids"]) for r in first) / 18
    )
    (end,) = encoded(talkers[0], "", "")[1]
    assert metrics("out", "cut_share")[0] == pytest.approx(
        sum(r["ids"][-1] != end for r in first) / 18
    )


def divergences(model, teacher, prompt, reply, temperature):
    """From the teacher, and then from the student, over the ids that both have."""
    own = logits_of(model, prompt, reply)
    q = (own / temperature).log_softmax(-1)
    p = (logits_of(teacher, prompt, reply).detach()[:, : own.shape[1]] / temperature).log_softmax(
        -1
    )
    return [temperature**2 * (a.exp() * (a - b)).sum(-1) for a, b in [(p, q), (q, p)]]


@pytest.mark.parametrize(
    ("kind", "temperature", "sft_weight"), [("whole", 1, 0), ("adapter", 2, 0.5)]
)
def test_distillation_on_given_text(talkers, kind, temperature, sft_weight, device):
    (start, model), teacher = start_of(talkers[0], kind), load(talkers[1])
    chats = [{"prompt": p["prompt"], "completion": p["chosen"]} for p in pairs(6)]
    keys = {"distill_temperature": temperature, "sft_weight": sft_weight, "batch_size": 2}
    keys |= {
        "dataset": write_records("chats.jsonl", chats),
        "teacher": talkers[1],
        "device": device,
    }
    run("train", init_from=start, **keys, **RUN)
    examples = [encoded(talkers[0], chat["prompt"], chat["completion"]) for chat in chats]

    def losses_of(example):
        divergence = divergences(model, teacher, *example, temperature)[0]
        return divergence - sft_weight * logprobs_of(model, *example)

    check_updates(model, lambda _: torch.cat([*map(losses_of, examples)]).mean())


@pytest.mark.parametrize(("kind", "temperature"), [("whole", 2), ("adapter", 1), ("capped", 2)])
def test_distillation_on_the_students_replies(talkers, kind, temperature, device):
    (start, model), teacher = start_of(talkers[0], kind), load(talkers[1])
    keys = {"distill_temperature": temperature, "max_new_tokens": 7, "num_generations": 2}
    keys |= {
        "dataset": write_records("sums.jsonl", sums(6)),
        "teacher": talkers[1],
        "device": device,
    }
    run("train", init_from=start, batch_size=3, **keys, **RUN)

    def losses_of(line):
        return divergences(model, teacher, line["prompt_ids"], line["ids"], temperature)[1]

    check_updates(model, lambda step: torch.cat([*map(losses_of, replies_at(step))]).mean())
