#!/usr/bin/env python3
"""Does GRPO teach a small model to pick the right number from a sentence, within six tokens?"""

import itertools
import random

from learning import conclude, parser_for, train, write_records

NAMES = ["Ann", "Bob", "Kim", "Tom", "Sue", "Max"]


def main() -> None:
    args, overrides = parser_for("grpo", __doc__).parse_known_args()
    dice = random.Random(0)
    # No two prompts have the same numbers, so the held-out ones are new.
    records = []
    for pair in dice.sample(list(itertools.permutations(range(10, 100), 2)), 640):
        ages = dict(zip(dice.sample(NAMES, 2), pair, strict=True))
        facts = " and ".join(f"{name} is {age}" for name, age in ages.items())
        asked = dice.choice([*ages])
        records.append({"prompt": f"{facts}. What is {asked}'s age?", "answer": ages[asked]})
    keys = {"dataset": write_records(args.out / "ages.jsonl", records), "reward": "number"}
    keys |= {"lora_rank": 16, "learning_rate": 2e-4, "max_new_tokens": 6, "examples_per_update": 8}
    keys |= {"max_iters": 15, "eval_interval": 5}
    reward = train(args, overrides, "val_reward", **keys)
    conclude(reward[0] < 0.3 and reward[-1] > 0.7, "a reward from under 0.3 to over 0.7")


if __name__ == "__main__":
    main()
