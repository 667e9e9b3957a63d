#!/usr/bin/env python3
"""Does distillation bring a small model nearer to its teacher, on held-out conversations?"""

from learning import conclude, parser_for, train


def main() -> None:
    parser = parser_for("distill", __doc__)
    parser.add_argument("conversations", help="a file of a few hundred")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args, overrides = parser.parse_known_args()
    keys = {"dataset": args.conversations, "teacher": args.teacher, "lora_rank": 16}
    keys |= {"examples_per_update": 4, "max_iters": 10, "eval_interval": 10, "eval_iters": 3}
    divergence = train(args, overrides, "val_loss", **keys)
    conclude(divergence[-1] < divergence[0], "a lower KL divergence")


if __name__ == "__main__":
    main()
