"""A stand-in for training, which writes a run's folder at once."""

import dataclasses
import json

from geopo.config import load_config, parse_value, written_config
from geopo.sweeping.grid import Grid
from geopo.workdir import Workdir

SMALL = (
    "steps=2 rollout.prompts=4 rollout.group_size=4 train.row_tokens=128 eval.problems=16 "
    "log.progress=False log.tensorboard=False"
)


def flags(text):
    return [f"--config.{flag}" for flag in text.split()]


def parsed(text):
    pairs = (flag.split("=", 1) for flag in text.split())
    return {path: parse_value(path, value) for path, value in pairs}


def grid(text, name="tiny"):
    return {run.name: run.settings for run in Grid(written_config(name), parsed(text)).runs}


def tiny(text):
    return load_config("tiny", parsed(text))


class MadeUpTraining:
    """Takes the place of `Worker.train`. A run ends at `score(settings)`."""

    def __init__(self):
        self.started, self.failing = [], set()
        self.score = lambda settings: 0.5 + settings.seed / 100

    def __call__(self, settings, path):
        folder = Workdir(path)
        self.started.append(folder.path.name)
        if folder.path.name in self.failing:
            return "It broke <b>badly</b>."
        record = {"format_version": 1, "config": dataclasses.asdict(settings), "versions": []}
        folder.write("run.json", json.dumps(record | {"horizon": settings.steps}))
        rows = [{"step": 0, "eval/digits/pass@1": 0.25}]
        for step in range(1, settings.steps + 1):
            rows.append({"step": step, "reward": step / 7, "num_tokens": 9 * step, "step_time": 1})
        rows[-1] |= {"eval/digits/pass@1": self.score(settings), "eval/digits/reward": 3.0}
        folder.write_rows("metrics.jsonl", rows)
        return ""
