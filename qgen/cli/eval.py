"""Quantize a model's weights with each scheme, and report size, error and speed."""

import argparse
import json
import math
from collections import defaultdict
from typing import Any

from qgen import evaluate
from qgen.cli import arguments
from qgen.cli.output import counted, progress, say, table, warn
from qgen.evaluate import Evaluation, Measurement, Score
from qgen.runtime import backends
from qgen.runtime.devices import arch_of
from qgen.weights import weights_of

THROUGHPUT = "bytes that quantize reads and writes, over the time of warm eager calls, launches included"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("schemes", nargs="+", metavar="SCHEME", help=arguments.SCHEME_HELP)
    add("--on", required=True, metavar="MODEL", help="a Hugging Face name, a folder or a .safetensors file")
    add("--json", action="store_true", help="print JSON, with figures for each tensor")
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    add("--backend", choices=backends.MODULES, help="default: the fastest that the device has")


def run(args: argparse.Namespace) -> int:
    device = arguments.device_from(args.device)
    backend = args.backend or backends.default(device)
    backends.choose(backend, device)  # every refusal comes before the download
    obstacles = {s: evaluate.obstacle(s.on(arch_of(device))) for s in arguments.schemes_from(args.schemes)}
    left_out = {scheme.name: obstacle for scheme, obstacle in obstacles.items() if obstacle}
    for name, obstacle in left_out.items():
        warn(f"qgen: cannot evaluate {name}: {obstacle}")
    schemes = [scheme for scheme, obstacle in obstacles.items() if not obstacle]
    if not schemes:
        return 1

    weights = weights_of(args.on)
    with progress(sum(weight.size for weight in weights)) as advance:
        result = evaluate.evaluate(schemes, weights, device, backend, advance)
    if not result.scores[0].tensors:
        raise ValueError("\n".join([f"{args.on} has no weights to quantize.", *_skipped(result)]))

    setting = {"model": args.on, "device": arguments.device_name(device), "backend": backend}
    if args.json:
        print(json.dumps(setting | _as_json(result, left_out), indent=2, allow_nan=False))
    else:
        _print(result, **setting)
    return 0


def _print(result: Evaluation, model: str, device: str, backend: str) -> None:
    first = result.scores[0]
    size = f"{counted(len(first.tensors), 'tensor')}, {counted(first.total.values, 'value')}"
    say(f"{model}: {size}, on {device} with the {backend} backend\n")
    headings = ["scheme", "bits/value", "SQNR dB", "worst dB", "worst tensor", "GB/s"]
    table(headings, map(_row, result.scores), numeric={*headings} - {"scheme", "worst tensor"})
    say(f"\nGB/s: {THROUGHPUT}.")
    for line in _skipped(result):
        say(line)
    for score in result.scores:
        if broken := sum(math.isnan(each.sqnr_db) for each in score.tensors):
            say(f"{score.scheme} gives NaN or Inf in {counted(broken, 'tensor')}; `qgen verify` may say why.")


def _row(score: Score) -> list[str]:
    total, worst, speed = score.total, score.worst, score.total.gigabytes_per_second
    figures = f"{total.bits_per_value:.3f}", f"{total.sqnr_db:.2f}", f"{worst.sqnr_db:.2f}"
    return [score.scheme.name, *figures, worst.name, f"{speed:.0f}" if speed >= 100 else f"{speed:.3g}"]


def _skipped(result: Evaluation) -> list[str]:
    names = defaultdict(list)
    for name, reason in result.skipped.items():
        names[reason].append(name)
    return [
        f"Skipped {counted(len(found), 'tensor')} with {reason}: {found[0]}{', ...' if found[1:] else ''}"
        for reason, found in names.items()
    ]


def _as_json(result: Evaluation, left_out: dict[str, str]) -> dict[str, Any]:
    return {
        "throughput_counts": THROUGHPUT,
        "schemes": [
            {
                "name": score.scheme.name,
                **_figures(score.total),
                "worst_tensor": {"name": score.worst.name, **_figures(score.worst)},
                "tensors": [{"name": each.name, **_figures(each)} for each in score.tensors],
            }
            for score in result.scores
        ],
        "skipped_schemes": left_out,
        "skipped_tensors": result.skipped,
    }


def _figures(measured: Measurement) -> dict[str, Any]:
    """JSON has no Inf or NaN, so such an SQNR is null, and `exact` and `finite` say which it was."""
    return {
        "values": measured.values,
        "stored_bytes": measured.stored_bytes,
        "bits_per_value": measured.bits_per_value,
        "sqnr_db": measured.sqnr_db if math.isfinite(measured.sqnr_db) else None,
        "exact": measured.noise == 0,
        "finite": math.isfinite(measured.noise),
        "gigabytes_per_second": measured.gigabytes_per_second,
    }
