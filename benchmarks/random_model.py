"""Writes a model of a real shape with random weights, and prompts for it. Needs no network.

    python benchmarks/random_model.py FOLDER [--like Qwen/Qwen2.5-7B-Instruct]

Such a model all but never stops, so every response runs to its length limit.
"""

import argparse
import json
import random
import string
from pathlib import Path

import torch
import transformers
from model_shapes import KEYS, SHAPES

from geopo.models.tiny import byte_tokenizer


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--like", choices=SHAPES, default="Qwen/Qwen2.5-1.5B-Instruct")
    flags = parser.parse_args()
    folder, shape = flags.folder, dict(zip(KEYS, SHAPES[flags.like], strict=True))

    tokenizer = byte_tokenizer()
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    # A token is a byte, so with the chat template these take 100 tokens on average.
    rng = random.Random(0)
    with open(folder / "prompts.jsonl", "w") as file:
        for _ in range(1024):
            prompt = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(51, 111)))
            print(json.dumps({"prompt": prompt, "answer": "0"}), file=file)


if __name__ == "__main__":
    main()
