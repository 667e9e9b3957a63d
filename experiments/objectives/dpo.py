#!/usr/bin/env python3
"""Does DPO teach a small model a preference that holds on pairs that it has not seen?"""

from learning import conclude, parser_for, train


def main() -> None:
    parser = parser_for("dpo", __doc__)
    parser.add_argument("pairs", help="a file of a few hundred short pairs")
    args, overrides = parser.parse_known_args()
    keys = {"lora_rank": 16, "learning_rate": 2e-4, "examples_per_update": 16}
    keys |= {"max_iters": 10, "eval_interval": 5}
    accuracy = train(args, overrides, "val_reward_accuracy", dataset=args.pairs, **keys)
    conclude(accuracy[-1] > 0.75, "an accuracy above 0.75")


if __name__ == "__main__":
    main()
