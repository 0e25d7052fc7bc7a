"""The `geopo` command."""

import argparse
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import ExitStack

from geopo import out_of_memory
from geopo.errors import GeopoError

COMMANDS = [
    "train",
    "sweep",
    "eval",
    "report",
    "export",
    "score",
    "plan",
    "selftest",
]
# Python's exit waits for every thread, and one may be in a reward function that never returns.
EXIT_SECONDS = 2


def main(argv: Sequence[str] | None = None) -> None:
    overrides, rest = _split_overrides(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    arguments = parser.parse_args(rest, argparse.Namespace(overrides=overrides, has_joined=False))
    if overrides and "config" not in arguments:
        parser.error("this command takes no --config.KEY=VALUE")
    # transformers otherwise advises installing torch, which geopo does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not (status := _run(arguments)):
        return
    if arguments.has_joined:
        from geopo import hosts

        hosts.leave(status)
    if argv is None:  # the process is ours
        deadline = threading.Timer(EXIT_SECONDS, os._exit, [status])
        deadline.daemon = True
        deadline.start()
    sys.exit(status)


def _run(arguments: argparse.Namespace) -> int:
    """The exit status."""
    try:
        with ExitStack() as arguments.stack, out_of_memory.explained():
            arguments.run(arguments)
    except GeopoError as error:
        print(f"geopo: {error}", file=sys.stderr, flush=True)
        return 1
    except KeyboardInterrupt:
        print("geopo: Interrupted.", file=sys.stderr, flush=True)
        return 130
    except SystemExit as error:
        if not isinstance(error.code, int):
            raise
        return error.code
    except Exception:
        if not arguments.has_joined:
            raise
        traceback.print_exc()
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("geopo", description="RL post-training of language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"geopo.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _split_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Takes out ml-collections' flags: `--config.a=1`, `--config.a 1`, `--[no]config.a`."""
    overrides, rest, words = {}, [], list(argv)
    while words:
        word = words.pop(0)
        if word.startswith("--noconfig."):
            overrides[word.removeprefix("--noconfig.")] = "False"
        elif word.startswith("--config."):
            path, equals, text = word.removeprefix("--config.").partition("=")
            if not equals:
                text = words.pop(0) if words and not words[0].startswith("--") else "True"
            overrides[path] = text
        else:
            rest.append(word)
    return overrides, rest
