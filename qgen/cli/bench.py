"""Time schemes beside the memory limit and the installed peers. Results are checked first."""

import argparse
import dataclasses
import itertools
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

from qgen.bench import attention, cases, cpu, decoding, experts, llama, matmuls, prepared, records, training
from qgen.bench.measure import Result, measure
from qgen.bench.overheads import Overheads, new_row_counts, overheads
from qgen.bench.records import OURS
from qgen.cli.arguments import SCHEME_HELP, device_from, device_name, positive
from qgen.cli.output import progress, say, table
from qgen.compiler.named import schemes_from
from qgen.runtime.core.layouts import LAYOUTS
from qgen.runtime.jit import backends, cxx

MEASURED = {
    "matmul": matmuls,
    "prepared": prepared,
    "attention": attention,
    "moe": experts,
    "decode": decoding,
    "llama": llama,
    "training": training,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("schemes", nargs="*", metavar="SCHEME_OR_SPEC", help=SCHEME_HELP)
    parser.add_argument(
        "--suite",
        action="append",
        choices=[*cases.SUITES, *MEASURED, "overheads", "cpu"],
        help="a fixed set of cases; with no schemes the default is peers, or cpu without a GPU",
    )
    parser.add_argument("--rows", type=positive, nargs="+", default=cases.LARGE, help="for the named schemes")
    parser.add_argument("--columns", type=positive, nargs="+", default=[cases.WIDTH], help="likewise")
    parser.add_argument("--scale-layout", choices=LAYOUTS, default="row_major", help="likewise")
    parser.add_argument("--no-peers", action="store_true", help="time qgen and the limit alone")
    parser.add_argument("--device", help="such as cuda:1")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print a CSV table, with a row for each case")


def run(args: argparse.Namespace) -> int:
    named = [cases.Case(scheme, scale_layout=args.scale_layout) for scheme in schemes_from(args.schemes)]
    device = device_from(args.device)
    suites = args.suite or ([] if named else ["peers" if device.type == "cuda" else "cpu"])
    if "cpu" in suites or device.type != "cuda":
        return _run_on_cpu(args, suites, named)
    wanted = cases.at(cases.both_ways(named), args.rows, args.columns)
    wanted += [case for suite in suites if suite in cases.SUITES for case in cases.SUITES[suite]()]
    first_calls = [case for case in cases.peers() if case.shape[0] == 4096] if "overheads" in suites else []

    work: list[tuple[Callable[..., Result], Any]] = [(measure, case) for case in wanted]
    for name, suite in MEASURED.items():
        work += [(suite.measure, case) for case in suite.cases() if name in suites]

    costs, results = [], []
    with torch.cuda.device(device), progress(len(first_calls) + len(work)) as advance:
        for case in first_calls:  # before anything else compiles them
            costs.append(overheads(case, device))
            advance(case.label, 1)
        new_rows = new_row_counts(device) if first_calls else {}
        for timed, case in work:
            results.append(timed(case, device, with_peers=not args.no_peers))
            advance(case.label, 1)

    if args.json:
        found = {"results": results, "overheads": costs, "new_rows": new_rows}
        print(json.dumps({"device": device_name(device), **found}, default=dataclasses.asdict, indent=1))
        return 0
    if args.csv:
        rows = [*map(records.of_result, results), *map(records.of_overheads, costs)]
        rows += [
            {"case": name, "new rows host us": a, "repeated host us": b} for name, (a, b) in new_rows.items()
        ]
        records.write(sys.stdout, torch.cuda.get_device_name(device), rows)
        return 0
    say(f"{device_name(device)}, torch {torch.__version__}, random bf16 input")
    if by_format := [
        result for (timed, _), result in zip(work, results, strict=True) if timed is prepared.measure
    ]:
        print_formats(by_format)
    if others := [result for result in results if result not in by_format]:
        print_times(others)
    if costs:
        _print_overheads(costs)
        headings = ["call", "new row count, host us", "repeated"]
        say()
        table(headings, [[name, *(f"{t:.1f}" for t in own)] for name, own in new_rows.items()], headings[1:])
    return 0


def _run_on_cpu(args: argparse.Namespace, suites: list[str], named: list[cases.Case]) -> int:
    if others := [suite for suite in suites if suite != "cpu"]:
        raise ValueError(f"the suite {others[0]} needs a GPU, and cannot run with the suite cpu")
    backends.check("cpu", device := torch.device("cpu"))
    wanted, results = [*(cpu.Case(case.scheme) for case in named), *(cpu.cases() if suites else ())], []
    with progress(len(wanted)) as advance:
        for case in wanted:
            results.append(cpu.measure(case, device, not args.no_peers))
            advance(case.label, 1)
    name = f"{cxx.instructions()} on {cxx.threads()} threads"
    if args.json:
        print(json.dumps({"device": name, "results": results}, default=dataclasses.asdict, indent=1))
    elif args.csv:
        records.write(sys.stdout, name, map(records.of_result, results))
    else:
        say(f"{name}, torch {torch.__version__}, random input")
        print_times(results)
    return 0


def print_times(results: list[Result]) -> None:
    timed = list(dict.fromkeys(name for result in results for name in result.microseconds))

    def cell(result: Result, name: str) -> str:
        if (time := result.microseconds.get(name)) is None:
            return ""
        share = f" ({result.limit / time:.0%})" if result.limit and name in OURS else ""
        return "*" * (name == result.default != "qgen") + f"{time:.2f}{share}"

    rows = [
        [
            r.case,
            r.op,
            "{} x {}".format(*r.shape),
            f"{r.limit:.2f}" if r.limit else "",
            *(cell(r, n) for n in timed),
        ]
        for r in results
    ]
    say("\nMicroseconds a call, with the share of the limit. A star marks a matmul's default backend.\n")
    table(["case", "op", "shape", "limit", *timed], rows, numeric=["shape", "limit", *timed])
    for peer in (name for name in timed if not name.startswith(OURS)):
        ratios = [
            r.microseconds[peer] / r.microseconds[records.default_of(r)]
            for r in results
            if peer in r.microseconds
        ]
        mean = statistics.geometric_mean(ratios)
        figures = f"{mean:.2f}x in the geometric mean, and {min(ratios):.2f}x at worst"
        say(f"qgen against {peer}, over {len(ratios)} cases: {figures}")


def print_formats(results: list[Result]) -> None:
    names = list(dict.fromkeys(name for result in results for name in result.microseconds))
    rows = []
    for case, own in itertools.groupby(results, lambda result: result.case):
        first, *_ = each = list(own)
        times = [" / ".join(f"{r.microseconds[n]:.0f}" for r in each if n in r.microseconds) for n in names]
        rows.append([case, f"{first.limit or 0:.0f}", *times])
    counts = " / ".join(map(str, prepared.ROWS))
    say(f"\nMicroseconds for [M, {prepared.K}] x [{prepared.N}, {prepared.K}], with M = {counts}.\n")
    table(["weights", "limit", *names], rows, numeric=["limit"])
    rows = []
    for m in prepared.ROWS:
        timed = [
            r.microseconds | ({"the limit": r.limit} if r.limit else {}) for r in results if r.shape[0] == m
        ]
        ratios = [[t[name] / t["qgen"] for t in timed if name in t] for name in ("the limit", *names[1:])]
        rows.append(
            [str(m), *(f"{statistics.geometric_mean(r):.2f} ({min(r):.2f})" if r else "" for r in ratios)]
        )
    say("\nTheir times over qgen's: the geometric mean, and in brackets the least.\n")
    table(["M", "the limit", *names[1:]], rows, numeric=["M"])


def _print_overheads(costs: list[Overheads]) -> None:
    callers = list(dict.fromkeys(name for cost in costs for name in cost.host_microseconds))
    headings = ["case", "first call, s", "temporary bytes", *(f"{name}, host us" for name in callers)]
    rows = [
        [
            cost.case,
            f"{cost.first_call_seconds:.2f}",
            str(cost.temporary_bytes),
            *(
                f"{cost.host_microseconds[name]:.1f}" if name in cost.host_microseconds else ""
                for name in callers
            ),
        ]
        for cost in costs
    ]
    say()
    table(headings, rows, numeric=headings[1:])
