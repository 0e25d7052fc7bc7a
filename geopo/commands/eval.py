"""Evaluate a run, or any model, on held-out sets."""

import argparse

from geopo.commands.shared import CONFIG_HELP, add_host_flags, join_hosts, parse_overrides, step
from geopo.errors import GeopoError

SHORTHANDS = {
    "sets": "data.eval",
    "samples": "eval.samples",
    "temperature": "eval.temperature",
    "greedy": "eval.greedy",
    "max_new_tokens": "eval.max_new_tokens",
    "problems": "eval.problems",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", help="a run's folder; the results go under its eval/")
    parser.add_argument(
        "--step", type=step, help="its checkpoint, best, or 0 for the start; by default the newest"
    )
    parser.add_argument("--config", help=f"for a model not trained here: {CONFIG_HELP}")
    parser.add_argument("--output", metavar="DIR", help="put the results in this very folder")
    keys = parser.add_argument_group("short for config keys")
    keys.add_argument("--sets", nargs="+", metavar="SET", help="names or paths, as in data.eval")
    keys.add_argument("--samples", type=int, metavar="K", help="for avg@k, pass@k and maj@k")
    keys.add_argument("--temperature", type=float, metavar="T", help="of those samples")
    keys.add_argument("--greedy", action=argparse.BooleanOptionalAction, help="on by default")
    keys.add_argument("--max-new-tokens", type=int, metavar="N", help="the length limit")
    keys.add_argument("--problems", type=int, metavar="N", help="only the first N of each set")
    add_host_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from geopo.config import load_config, parse_value
    from geopo.experiment import resolve
    from geopo.training.saved import saved_config
    from geopo.workdir import RECORD, Workdir

    if not arguments.config and not arguments.workdir:
        raise GeopoError("Give --workdir for a run, or --config for a model not trained here.")
    flags = {key: getattr(arguments, flag) for flag, key in SHORTHANDS.items()}
    if arguments.sets:  # as in the key, commas separate too
        flags["data.eval"] = parse_value("data.eval", ",".join(arguments.sets))
    overrides = parse_overrides(arguments) | {k: v for k, v in flags.items() if v is not None}
    if arguments.config:
        config = load_config(arguments.config, overrides)
    else:
        config = saved_config(Workdir(arguments.workdir), overrides)
    settings, _ = resolve(config)
    if arguments.config and arguments.workdir:
        folder = Workdir(arguments.workdir)
        if RECORD in folder.names():
            folder.record_for(settings, machine={})  # refuses a run of another config
    join_hosts(arguments)

    from geopo import hosts
    from geopo.evaluating import evaluate
    from geopo.evaluation.table import print_table

    summary = evaluate(config, arguments.workdir, step=arguments.step, output=arguments.output)
    if hosts.is_first():
        print_table(summary)
