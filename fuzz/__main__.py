"""Runs one target. Its corpus and findings are kept outside the checkout."""

import argparse
import logging
import os
import sys
from importlib import import_module
from pathlib import Path

import atheris
import structlog

TARGETS = ("frames", "channel", "egress", "paths", "http")
_GUIDING = ["fuzz", "daemon", "runtime", "gateway_client", "h11"]
_NETWORK = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"}


def _forbid_network(event: str, _: object) -> None:
    """Inputs name any host, so a fake that no longer fits must end the run before it dials."""
    if event in _NETWORK:
        print(f"a target reached {event}", file=sys.stderr, flush=True)
        os._exit(70)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", usage="%(prog)s [TARGET] [SECONDS|FILE]")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds_or_file")
    parser.add_argument("cache", type=Path)
    asked = parser.parse_args()

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    with atheris.instrument_imports(include=_GUIDING):
        target = import_module(f"fuzz.{asked.target}")
    sys.addaudithook(_forbid_network)
    if not asked.seconds_or_file.isdigit():
        target.check(Path(asked.seconds_or_file).read_bytes())
        return

    folder = asked.cache / asked.target
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    spelled = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    (folder / "words").write_text("".join(f'"{each}"\n' for each in spelled))
    options = {
        "max_total_time": asked.seconds_or_file,
        "timeout": 20,
        "max_len": 1024,
        "dict": folder / "words",
        "artifact_prefix": f"{folder}/",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], target.check)
    atheris.Fuzz()


main()
