"""Times a whole training step of geopo, TRL and Tunix, one after the other, on the same work.

    python benchmarks/speed.py --workload gsm8k --data path/to/gsm8k/train.jsonl \\
        --tunix-python path/to/its/environment/bin/python

Each trainer runs in a process of its own, with an empty compilation cache. Rewards are random, and
leave no group to skip. Flags override the workload's values.
"""

import argparse
import datetime
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import child

TRAINERS = ["geopo", "trl", "tunix"]
H100 = {"dtype": "bfloat16", "prompts": 16, "max_new_tokens": 512, "memory_cap": 100}
WORKLOADS = {
    "gsm8k": {},
    "few_shot": {
        "example_tokens": 1000,
        "prompts": 2,
        "group_size": 16,
        "max_new_tokens": 64,
        "trl_micro_batch": 1,
        "remat": ["tunix"],
    },
    "short": {
        "data": "arithmetic",
        "prompts": 16,
        "max_new_tokens": 24,
        "updates": 4,
        "kl": 0.04,
        "trl_micro_batch": 16,
        "tunix_micro_batch": 4,
    },
    "long": {
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "prompts": 2,
        "max_new_tokens": 1024,
        "trl_micro_batch": 1,
        "remat": ["tunix"],
    },
    "h100_1.5b": dict(H100, model="Qwen/Qwen2.5-1.5B-Instruct", trl_micro_batch=16),
    "h100_7b_lora": dict(H100, model="Qwen/Qwen2.5-7B-Instruct", lora_rank=16),
}
FURTHER_RUNS = {"again": "run again", "skipping": "half the groups equal"}
# Figures compare only where all of these are equal.
WORK = (
    "model data dtype steps prompts group_size example_tokens max_new_tokens updates kl lora_rank"
)


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--workload", choices=WORKLOADS, default="gsm8k")
    add("--trainers", nargs="+", choices=TRAINERS, help="default: all, Tunix if it has a Python")
    add("--again", action="store_true", help="run geopo once more, with its compilations kept")
    add("--skipping", action="store_true", help="run geopo with half the groups equal, too")
    add("--results", type=Path, help="a JSON file that keeps figures, and supplies earlier ones")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", default="tfds:gsm8k")
    add("--dtype", default="float32", choices=["float32", "bfloat16"])
    add("--steps", type=int, default=4, help="the first is timed apart, unless it is the only one")
    add("--prompts", type=int, default=4)
    add("--group-size", type=int, default=8)
    add("--example-tokens", type=int, default=0, help="of worked examples before each problem")
    add("--max-new-tokens", type=int, default=256)
    add("--updates", type=int, default=1)
    add("--kl", type=float, default=0.0)
    add("--lora-rank", type=int, default=0)
    add("--memory-cap", type=float, default=20, help="GiB of host memory")
    add("--time-limit", type=float, default=3600, help="seconds for one trainer's process")
    add("--set", nargs="*", default=[], metavar="KEY=VALUE", help="for geopo's config")
    add(
        "--remat",
        nargs="*",
        choices=TRAINERS[1:],
        default=[],
        help="peers that recompute activations from the start; others do if they do not fit",
    )
    add("--trl-micro-batch", type=int, default=4, help="rows")
    add("--trl-attention", default="sdpa", help="transformers' attn_implementation")
    add("--trl-sampler", default="generate", choices=["generate", "continuous", "vllm"])
    add("--tunix-micro-batch", type=int, default=1, help="groups")
    add("--tunix-python", help="the Python of an environment that has google-tunix")
    parser.set_defaults(**WORKLOADS[parser.parse_args().workload])
    work = parser.parse_args()
    work.trainers = work.trainers or TRAINERS[: 3 if work.tunix_python else 2]
    if work.steps < 1:
        parser.error("--steps must be at least 1")
    if work.updates < 1 or work.prompts % work.updates:
        parser.error("--updates must divide --prompts")
    if "tunix" in work.trainers and not Path(work.tunix_python or "").is_file():
        parser.error("Tunix needs --tunix-python, the path of a Python")
    if "tunix" in work.trainers and work.lora_rank:
        parser.error("LoRA is set up for geopo and TRL only")
    return work


def changed(work, **values):
    return SimpleNamespace(**vars(work) | values)


def check_tunix(work):
    """Tunix has model code of its own, and timing another function would prove nothing."""
    ours = child.require("speed_tunix.py", "logits", work, python=work.tunix_python)["logits"]
    theirs = child.require("speed_trl.py", "logits", work)["logits"]
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"Tunix's logits differ from transformers' by at most {gap:.1e}.", file=sys.stderr)
    if not gap < 1e-2:
        sys.exit("Tunix does not compute this model.")


def timed(work, values):
    """Of values that run over the steps in equal shares, those of the timed steps."""
    return values[len(values) // work.steps :] or values


def useful_flops(work, tokens):
    """Of matmuls with weights. A group's prompt counts once, and padding never."""
    shape = SimpleNamespace(**work.shape)
    attention = 2 * (shape.num_attention_heads + shape.num_key_value_heads) * shape.head_dim
    layers = shape.num_hidden_layers * shape.hidden_size * (attention + 3 * shape.intermediate_size)
    prompts = sum(map(len, timed(work, work.ids)))
    forward = 2 * (layers * (prompts + tokens) + shape.hidden_size * shape.vocab_size * tokens)
    sampling, reference, update = 1, bool(work.kl), 2 if work.lora_rank else 3
    return forward * (sampling + reference + update)


def measure(trainer, work, cache):
    """One process's figures, or why it `stopped`."""
    run = child.call(
        f"speed_{trainer}.py",
        "train",
        work,
        python=work.tunix_python if trainer == "tunix" else None,
        cache=cache,
        gib=work.memory_cap,
        seconds=work.time_limit,
    )
    if "stopped" in run:
        return {"stopped": run["stopped"]}
    seconds, sampling, tokens = (timed(work, run[key]) for key in ("seconds", "sampling", "tokens"))
    return {
        "rate": sum(tokens) / sum(seconds),
        "tokens": mean(tokens),
        "step": mean(seconds),
        "sampling": mean(sampling),
        "rest": mean(seconds) - mean(sampling),
        "first_step": run["first_end"] - run["started"],
        "gib": (run["device_bytes"] or run["host_bytes"]) / 2**30,
        "share": useful_flops(work, sum(tokens)) / sum(seconds) / work.matmul_rate,
        "settings": run["settings"],
    }


def measure_all(trainer, work):
    """Every run that the flags ask of one trainer."""
    with tempfile.TemporaryDirectory() as cache:
        result = measure(trainer, work, cache)
        if result.get("stopped") == child.TOO_LARGE and trainer not in ["geopo", *work.remat]:
            return measure_all(trainer, changed(work, remat=[trainer]))
        if trainer == "geopo" and "rate" in result:
            if work.again:
                result["again"] = measure(trainer, work, cache)
            if work.skipping:
                result["skipping"] = measure(trainer, changed(work, reward="half_equal"), cache)
    return result | {"date": datetime.date.today().isoformat()}


def report(results, fresh):
    print(
        "| Trainer | Tokens/s | Tokens a step | Step, s | Sampling, s | The rest, s "
        "| To the first step, s | Peak GiB | Of the matmul rate | Settings |"
    )
    print("|---" * 10 + "|")
    for trainer in filter(results.get, TRAINERS):
        result = results[trainer]
        name = trainer if trainer in fresh else f"{trainer} ({result['date']})"
        print_row(name, result)
        for run, label in FURTHER_RUNS.items():
            if run in result:
                print_row(f"{name}, {label}", result[run])
    finished = {trainer: result for trainer, result in results.items() if "rate" in result}
    ours = finished.pop("geopo", None)
    if ours and finished:
        name, peer = max(finished.items(), key=lambda item: item[1]["rate"])
        print(
            f"\ngeopo runs at {ours['rate'] / peer['rate']:.2f}x the rate of {name}, the faster "
            f"peer, in {ours['gib'] / peer['gib']:.2f}x its memory."
        )


def print_row(name, result):
    if "stopped" in result:
        print(f"| {name} | {result['stopped']} |" + " |" * 8)
    else:
        row = (
            "| {} | {rate:.1f} | {tokens:.0f} | {step:.2f} | {sampling:.2f} | {rest:.2f} "
            "| {first_step:.1f} | {gib:.1f} | {share:.1%} | {settings} |"
        )
        print(row.format(name, **result))


def main():
    flags = parse()
    path = flags.results
    kept = json.loads(path.read_text()) if path and path.exists() else {}
    title = ", ".join(f"{key}={getattr(flags, key)}" for key in WORK.split())
    with tempfile.TemporaryDirectory() as folder:
        work = changed(flags, results=None, file=f"{folder}/prompts.jsonl", reward="half_right")
        inputs = child.require("speed_inputs.py", "prompts", work)
        machine = child.require("speed_inputs.py", "machine", work)
        work = changed(work, **inputs, matmul_rate=machine["rate"])
        if "tunix" in work.trainers:
            check_tunix(work)
        results = kept.setdefault(machine["name"], {}).setdefault(title, {})
        for trainer in work.trainers:
            results[trainer] = measure_all(trainer, work)
            if path:
                path.write_text(json.dumps(kept, indent=1))
    print(f"{machine['name']}: {machine['rate'] / 1e9:,.0f} GFLOP/s in a {work.dtype} matmul.")
    print(f"{title}; prompts of {mean(map(len, work.ids)):.0f} tokens on average.\n")
    report(results, work.trainers)
    if any(results[trainer].get("stopped") == "failed" for trainer in work.trainers):
        sys.exit(1)


if __name__ == "__main__":
    main()
