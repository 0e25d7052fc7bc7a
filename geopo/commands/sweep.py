"""Train methods × seeds × settings, and compare them with confidence intervals."""

import argparse

from geopo.commands.shared import CONFIG_HELP, parse_overrides
from geopo.errors import GeopoError

EXAMPLE = """example:
  geopo sweep --config=tiny --workdir=runs/sweep \\
      --config.sweep.methods=grpo,gopo --config.sweep.seeds=0,1,2 \\
      --config.sweep.settings.optimizer.learning_rate=1e-3,3e-3"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = EXAMPLE, argparse.RawDescriptionHelpFormatter
    parser.add_argument("--config", required=True, help=CONFIG_HELP)
    parser.add_argument("--workdir", required=True, help="the folder for all the runs")
    parser.add_argument(
        "--shard", default="1/1", metavar="I/N", help="of N machines, do the I-th one's runs"
    )


def run(arguments: argparse.Namespace) -> None:
    from geopo.config import written_config
    from geopo.sweeping.loop import sweep

    config, overrides = written_config(arguments.config), parse_overrides(arguments)
    results = sweep(config, arguments.workdir, shard=arguments.shard, overrides=overrides)
    print(results, flush=True)
    if results.failed:
        raise GeopoError(f"{len(results.failed)} of the runs failed. The same command tries again.")
