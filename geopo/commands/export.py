"""Write a run's model as a folder that transformers loads, or its adapter for PEFT."""

import argparse
import os

from geopo.commands.shared import add_host_flags, is_distributed, join_hosts, step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="the run's folder")
    parser.add_argument("--output", required=True, help="a new or empty folder, local or on gs://")
    parser.add_argument(
        "--step", type=step, help="a checkpoint's step, or best; by default the newest"
    )
    parser.add_argument(
        "--dtype",
        default="float32",
        help="float32 (the default), or bfloat16 or float16, which round small updates away",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="of a LoRA run: a PEFT adapter, not a merged model"
    )
    add_host_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if not is_distributed(arguments):  # a run may be holding the accelerator, which is not needed
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    join_hosts(arguments)

    from geopo import hosts
    from geopo.training.exporting import export

    folders = arguments.workdir, arguments.output
    written = export(*folders, arguments.step, arguments.dtype, adapter=arguments.adapter)
    if hosts.is_first():
        print(f"Wrote step {written} to {arguments.output}.")
