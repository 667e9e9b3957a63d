"""Teaches a model from the hub to add like a pirate with LoRA, chats with it, and exports it."""

import backspool

base = "HuggingFaceTB/SmolLM2-135M-Instruct"
sums = [(a, b) for a in range(7) for b in range(7)]
chats = [{"prompt": f"What is {a} + {b}?", "completion": f"Arr, {a + b}, matey!"} for a, b in sums]
run = backspool.train(
    init_from=base, dataset=chats, lora_rank=8, epochs=1, block_size=128, batch_size=1, eval_iters=2
)
print(backspool.load(run).chat([{"role": "user", "content": "What is 7 + 2?"}], temperature=0).text)
backspool.export(run, "pirate.gguf", weights="q8_0")
