"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from qgen.cli.output import warn
from qgen.extras import MissingExtra

COMMANDS = {
    "list": "list the built-in schemes",
    "show": "explain a scheme, or print its kernel",
    "build": "write the generated packages of specs, or of the built-ins",
    "verify": "try schemes on edge cases and on every backend",
    "eval": "measure schemes on a model's weights, and on its predictions",
    "convert": "quantize a checkpoint",
    "serve": "run vLLM with schemes for the weights and the KV cache",
    "bench": "time kernels against the memory limit",
    "tune": "find and save a matmul's best launch shapes on this GPU",
    "doctor": "say which devices and backends work here, and why",
}

# As shells report a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(tuple(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("QGEN_DEBUG") == "1":
            raise
        status, message = _explain(error)
        _drain()
        if status != PIPE_CLOSED:  # as under `head`, which is no mistake
            warn(f"qgen: {message}")
        return status


def _run(words: tuple[str, ...]) -> int:  # not a list: in this package that name is a command
    parser = argparse.ArgumentParser(prog="qgen", description="Quantization kernels from short specs.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if words[:1] == (name,):  # no command pays for another's imports
            module = importlib.import_module(f"qgen.cli.{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    try:
        args, others = parser.parse_known_args(words or ["--help"])
        if others and "others" not in args:
            parser.error(f"unrecognized arguments: {' '.join(others)}")
        args.others = others
    except SystemExit as stop:
        return int(stop.code or 0)
    return int(args.run(args))


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "interrupted"
    if isinstance(error, BrokenPipeError):
        return PIPE_CLOSED, ""
    if isinstance(error, OSError) and error.filename:
        return 1, f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | MissingExtra):
        return 1, str(error)
    return 1, f"{type(error).__name__}: {error}\nSet QGEN_DEBUG=1 for the traceback."


def _drain() -> None:
    """Python flushes stdout again as it exits, and would then complain about a closed pipe or a full disk."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
