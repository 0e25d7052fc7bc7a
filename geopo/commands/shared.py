"""Flags that several subcommands take."""

import argparse
import re
import signal
from typing import Any

from geopo.errors import GeopoError

CONFIG_HELP = "a shipped config's name, or a Python file; override keys as --config.a.b=value"


def step(text: str) -> int | str:
    """argparse names it in a refusal: "invalid step value"."""
    return "best" if text == "best" else int(text)


def parse_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    from geopo.config import parse_value

    return {path: parse_value(path, text) for path, text in arguments.overrides.items()}


def checked_config(arguments: argparse.Namespace) -> Any:
    from geopo.config import load_config
    from geopo.experiment import resolve

    config = load_config(arguments.config, parse_overrides(arguments))
    resolve(config)
    return config


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    hosts = parser.add_argument_group("several hosts", "Run the same command on each.")
    hosts.add_argument("--distributed", action="store_true", help="let JAX find a pod or Slurm job")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or name host 0's address,")
    hosts.add_argument("--hosts", type=int, metavar="N", help="the number of hosts")
    hosts.add_argument("--host-id", type=int, metavar="I", help="and this host's number")


def is_distributed(arguments: argparse.Namespace) -> bool:
    return arguments.distributed or arguments.coordinator is not None


def join_hosts(arguments: argparse.Namespace) -> None:
    named = arguments.coordinator, arguments.hosts, arguments.host_id
    if 0 < named.count(None) < len(named):
        raise GeopoError("--coordinator, --hosts and --host-id go together.")
    if arguments.coordinator is not None:
        if not re.fullmatch(".+:[0-9]+", arguments.coordinator):
            raise GeopoError(f"--coordinator must be HOST:PORT, not '{arguments.coordinator}'.")
        if not 0 <= arguments.host_id < arguments.hosts:
            raise GeopoError(f"--host-id must be 0 or more, and below --hosts={arguments.hosts}.")
    if is_distributed(arguments):
        from geopo import hosts

        # Python's handler would not run until the last host has come.
        usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            hosts.join(*named)
        finally:
            signal.signal(signal.SIGINT, usual)
        arguments.has_joined = True
        arguments.stack.enter_context(hosts.watched())
