"""Try schemes on edge cases, compare every backend present with the reference, and compile for the rest."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial

from qgen.cli import arguments
from qgen.cli.output import counted, progress, say
from qgen.compiler.named import named_by
from qgen.runtime.core.archs import TARGETS
from qgen.runtime.jit import backends
from qgen.verify import Report, compiling, verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("schemes", nargs="+", metavar="SCHEME", help=arguments.SCHEME_HELP)
    add("--backend", action="append", choices=backends.BACKENDS, help="may be repeated; default: all present")
    add("--arch", type=arguments.archs, default=TARGETS, metavar="sm90,...|all|none", help="to compile for")
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")


def run(args: argparse.Namespace) -> int:
    device = arguments.device_from(args.device)
    if device.type == "cpu" and "triton" not in sys.modules:  # Triton reads this as it is imported
        os.environ["TRITON_INTERPRET"] = "1"
    schemes = named_by(args.schemes)
    for named in schemes:  # a mistake in the last name should not wait for the first scheme's compiles
        named.scheme()
    faults = 0
    for named in schemes:
        with progress(None) as advance:
            status = partial(_step, advance, named.reference)
            report = verify(
                named.reference,
                named.file,
                backends=args.backend,
                archs=args.arch,
                device=device,
                status=status,
            )
        _print(report, arguments.device_name(device))
        faults += len(report.faults)
    return 1 if faults else 0


def _step(advance: Callable[[str, float], None], scheme: str, step: str) -> None:
    advance(f"{scheme}: {step}", 1)


def _print(report: Report, device: str) -> None:
    say(f"{report.scheme}: {counted(len(report.faults), 'fault') if report.faults else 'no faults'}")
    for finding in sorted(report.findings, key=lambda finding: not finding.fault):
        say(f"  {finding}")
    interpreted = {"triton": "triton's interpreter"} if backends.interpreting() else {}
    say(f"  ran on {device}: {', '.join(interpreted.get(name, name) for name in report.ran)}")
    if report.compiled:
        say(f"  compiled: {compiling.listed(report.compiled)}")
    for what, why in report.untried.items():
        say(f"  not tried: {what}, as {why}")
    sys.stdout.flush()
