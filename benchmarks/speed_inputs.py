"""What every trainer in speed.py shares: the prompts' tokens, and the machine's matmul rate."""

import json
import os
import platform
import re
from pathlib import Path

import child


def prompts(work, _):
    """Writes geopo's data file, and returns its prompts in the order in which geopo takes them."""
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoTokenizer

    from geopo.settings import DataSettings, PromptSettings
    from geopo.tasks import PromptEncoder, load_train, take

    folder = work.model
    if not Path(folder).is_dir():  # downloaded here, so that no trainer's clock is running
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    tokenizer, config = (
        AutoTokenizer.from_pretrained(work.model),
        AutoConfig.from_pretrained(folder),
    )
    encoder = PromptEncoder(tokenizer, PromptSettings())
    count = work.steps * work.prompts
    source = load_train(DataSettings(train=(work.data,)), required=())

    examples, position = "", count
    while len(tokenizer.encode(examples)) < work.example_tokens:
        [shot] = take(source, 0, position, 1)
        examples += f"{shot['prompt']}\n{shot.get('completion') or shot['answer']}\n\n"
        position += 1
    rows = [
        {"prompt": examples + problem["prompt"] if examples else problem["prompt"]}
        for problem in take(source, 0, 0, count)
    ]
    for place, row in enumerate(take(rows, 0, 0, count)):
        row["hopeless"] = place % 2
    Path(work.file).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    problems = take(load_train(DataSettings(train=(work.file,)), required=()), 0, 0, count)

    shape = config.to_dict()
    shape["head_dim"] = shape.get("head_dim") or config.hidden_size // config.num_attention_heads
    return {
        "ids": [encoder.encode(problem) for problem in problems],
        "stop": tokenizer.eos_token_id,
        "model_folder": str(folder),
        "shape": shape,
    }


def machine(work, _):
    """The hardware's name, and the best FLOP/s of a large matmul on all of its devices."""
    import jax

    from geopo.training.profiling import matmul_rate

    device = jax.devices()[0]
    name = f"{jax.device_count()} × {device.device_kind}"
    if device.platform == "cpu":
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = (
            f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}"
        )
    return {"name": name, "rate": jax.device_count() * matmul_rate(work.dtype)}


if __name__ == "__main__":
    child.serve(prompts, machine)
