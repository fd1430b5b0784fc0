"""Quantize a model's weights with each scheme, and report size, error and speed; with a text, quality too."""

import argparse
import contextlib
import functools
import json
import math
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qgen import checkpoints, pretrained
from qgen.checkpoints import files, read
from qgen.checkpoints.staging import Ranks
from qgen.cli import arguments, eval_kv, plot, processes
from qgen.cli.output import counted, progress, say, table, warn
from qgen.compiler.named import one_scheme, schemes_from
from qgen.eval import calibrating
from qgen.eval.quality import Judge, Quality, Trial, predicted_tokens
from qgen.eval.weights import Evaluation, Measurement, Score, evaluate
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.jit import backends
from qgen.streaming import Streamed

Qualities = dict[Scheme | None, Quality]

THROUGHPUT = "bytes that quantize reads and writes, over the time of warm eager calls, launches included"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("schemes", nargs="*", metavar="SCHEME", help=arguments.SCHEME_HELP)
    add(
        "--on",
        required=True,
        metavar="MODEL",
        help="a Hugging Face name, a folder, or a safetensors or GGUF file",
    )
    add("--text", metavar="FILE", help="also measure perplexity and KL divergence on this text")
    add("--calibrate", metavar="FILE", help="with --text, calibrate the weights' rounding on this other text")
    add("--activations", metavar="SCHEME", help="with --text, quantize the linear layers' inputs too")
    add(
        "--kv",
        action="append",
        metavar="SCHEME",
        help="with --text, judge a KV cache of this scheme; may be repeated",
    )
    add("--context", type=arguments.positive, default=512, metavar="TOKENS", help="of the text, at a time")
    add(
        "--plot",
        nargs="?",
        const="qgen_eval.png",
        type=Path,
        metavar="FILE",
        help="draw quality against bits per value",
    )
    add("--json", action="store_true", help="print JSON, with figures for each tensor")
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    add("--backend", choices=backends.BACKENDS, help="default: the fastest that the device has")


def run(args: argparse.Namespace) -> int:
    if not args.calibrate:
        return _run(args, Ranks())
    with processes.ranks() as ranks, processes.interruptible():
        return _run(args, ranks)


def _run(args: argparse.Namespace, ranks: Ranks) -> int:
    device = processes.own_device(args)
    backend = args.backend or backends.default(device)
    backends.check(backend, device)  # every refusal comes before the download
    caches = eval_kv.caches_from(args)
    if not args.schemes:
        return _caches_alone(args, caches, device)
    reasons = {s: s.on(arch_of(device)).cannot_quantize for s in schemes_from(args.schemes)}
    left_out = {scheme.name: reason for scheme, reason in reasons.items() if reason}
    for name, reason in left_out.items():
        warn(f"qgen: cannot evaluate {name}: {reason}")
    schemes = [scheme for scheme, reason in reasons.items() if not reason]
    if not schemes:
        return 1

    activations = args.activations and one_scheme(args.activations)
    if activations and (
        why := activations.on(arch_of(device)).cannot_quantize if args.text else "it needs --text"
    ):
        raise ValueError(f"cannot evaluate --activations {activations}: {why}")
    if args.calibrate and not args.text:
        raise ValueError("--calibrate needs --text, on which its result is judged")
    if args.plot:
        plot.check(args.plot)
    texts = args.text and _texts(args)

    weights = read.opened(files.locate(args.on), repeats=True)
    with progress(sum(weights.meta(name).shape.numel() for name in weights)) as advance:
        result = evaluate(schemes, weights, device, backend, advance)
    if not result.scores[0].tensors:
        raise ValueError("\n".join([f"{args.on} has no weights to quantize.", *_skipped(result)]))

    setting: dict[str, Any] = {"model": args.on, "device": arguments.device_name(device), "backend": backend}
    quantized = any(not isinstance(weights.meta(name), torch.Tensor) for name in weights)
    setting["quantized_as"] = weights.method if quantized else None
    qualities: Qualities = {}
    nearest: Qualities = {}
    rows: list[eval_kv.Row] = []
    if texts:
        judged, rows = _judged(args, texts, schemes, caches, activations, device, ranks)
        qualities = {s: judged[Trial(s, None, bool(s and args.calibrate))] for s in (None, *schemes)}
        nearest = {s: judged[Trial(s)] for s in schemes if args.calibrate}
        setting |= {
            "text": args.text,
            "calibrated_on": args.calibrate,
            "tokens": texts.tokens,
            "activations": activations and activations.name,
        }
        setting["unquantized_perplexity"] = _finite(qualities[None].perplexity)
    if ranks.rank:
        return 0
    if args.json:
        found = setting | _as_json(result, left_out, qualities, nearest) | _caches_as_json(rows)
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        _print(result, qualities, nearest, setting)
        if rows:
            eval_kv.show(rows)
    if args.plot:
        _plot(result, qualities, nearest, setting, args.plot)
    return 0


def _caches_alone(args: argparse.Namespace, caches: list[Scheme], device: torch.device) -> int:
    if not caches:
        raise ValueError("name a scheme for the weights, or one for the KV cache with --kv")
    for option in ("activations", "plot", "backend", "calibrate"):
        if getattr(args, option):
            raise ValueError(f"--{option} needs a scheme for the weights")
    texts, where = _texts(args), arguments.device_name(device)
    judged, rows = _judged(args, texts, [], caches, None, device, Ranks())
    plain = judged[Trial()].perplexity
    if args.json:
        setting = {"model": args.on, "device": where, "text": args.text, "tokens": texts.tokens}
        found = setting | {"unquantized_perplexity": _finite(plain)} | _caches_as_json(rows)
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        say(f"{args.on}: {counted(texts.tokens, 'token')}, on {where}")
        eval_kv.show(rows)
        say(f"\nWith a plain cache, the perplexity is {plain:.3f}.")
    return 0


class Texts(NamedTuple):
    source: checkpoints.Checkpoint
    judged: list[torch.Tensor]
    calibration: list[torch.Tensor]

    @property
    def tokens(self) -> int:
        return predicted_tokens(self.judged)


def _texts(args: argparse.Namespace) -> Texts:
    texts = [pretrained.read_text(each) if each else None for each in (args.text, args.calibrate)]
    source = checkpoints.load(args.on)
    if source.method and args.schemes:
        raise ValueError(
            f"--text compares with the unquantized model, but {args.on} is quantized ({source.method})"
        )
    return Texts(source, *([] if t is None else pretrained.windows(source, t, args.context) for t in texts))


def _judged(
    args: argparse.Namespace,
    texts: Texts,
    schemes: list[Scheme],
    caches: list[Scheme],
    activations: Scheme | None,
    device: torch.device,
    ranks: Ranks,
) -> tuple[dict[Trial, Quality], list[eval_kv.Row]]:
    source, windows, calibration = texts
    trials = [Trial(s, kv, bool(s and calibration)) for s in (None, *schemes) for kv in (None, *caches)]
    trials += [Trial(s) for s in schemes if calibration]
    with contextlib.ExitStack() as stack:
        steps = len(trials) + len(schemes) * bool(calibration)
        advance = stack.enter_context(progress(steps, quiet=ranks.rank > 0))
        if calibration:
            streamed = Streamed.of(source, schemes[0], device)
            judge = stack.enter_context(
                calibrating.judge(
                    streamed, windows, calibration, activations, args.backend, trials, ranks, advance
                )
            )
        else:
            model = pretrained.load_model(source, dtype=pretrained.dtype_on(device), device=device)
            judge = Judge(model, [each.to(device) for each in windows], activations, args.backend)
        bits = {cache: judge.cache_bits(cache) for cache in caches}
        found = {
            each: judge.judge(each, functools.partial(advance, str(each.weights or "unquantized")))
            for each in trials
        }
    return found, eval_kv.rows_of(found, bits)


def _plot(
    result: Evaluation, qualities: Qualities, nearest: Qualities, setting: dict[str, Any], path: Path
) -> None:
    points = [
        (
            s.scheme.name,
            s.total.bits_per_value,
            qualities[s.scheme].kl_divergence if qualities else s.total.sqnr_db,
        )
        for s in result.scores
    ]
    title = setting["model"] + (
        f", with activations in {setting['activations']}" if setting.get("activations") else ""
    )
    plot.draw(
        points,
        title,
        "KL divergence, nats a token" if qualities else "SQNR, dB",
        bool(qualities),
        path,
        [each.kl_divergence for each in nearest.values()],
    )
    warn(f"Plotted in {path}.")


def _print(result: Evaluation, qualities: Qualities, nearest: Qualities, setting: dict[str, Any]) -> None:
    first = result.scores[0]
    size = f"{counted(len(first.tensors), 'tensor')}, {counted(first.total.values, 'value')}"
    say("{model}: {size}, on {device} with the {backend} backend\n".format(size=size, **setting))
    headings = ["scheme", "bits/value", "SQNR dB", "worst dB", "worst tensor", "GB/s"]
    headings += ["perplexity", "KL"] if qualities else []
    rows = [_row(score, qualities.get(score.scheme)) for score in result.scores]
    for row, own in zip(rows, nearest.values(), strict=False):
        row.append(eval_kv.cells(own)[1])
    headings += ["KL, nearest"] if nearest else []
    table(headings, rows, numeric={*headings} - {"scheme", "worst tensor"})
    say(f"\nGB/s: {THROUGHPUT}.")
    if setting["quantized_as"]:
        say(
            f"The model is quantized ({setting['quantized_as']}): errors are against its dequantized weights."
        )
    if qualities:
        inputs = f", and their inputs to {setting['activations']}" if setting["activations"] else ""
        say(f"Perplexity and KL: over {setting['tokens']:,} tokens, with linear layers rounded{inputs}.")
        if nearest:
            say(
                f"Their rounding is calibrated on {setting['calibrated_on']}. SQNR is of rounding to nearest."
            )
        say(f"Unquantized, the perplexity is {qualities[None].perplexity:.3f}.")
    for line in _skipped(result):
        say(line)
    for score in result.scores:
        if broken := sum(math.isnan(each.sqnr_db) for each in score.tensors):
            say(f"{score.scheme} gives NaN or Inf in {counted(broken, 'tensor')}; `qgen verify` may say why.")


def _row(score: Score, quality: Quality | None) -> list[str]:
    total, worst, speed = score.total, score.worst, score.total.gigabytes_per_second
    figures = f"{total.bits_per_value:.3f}", f"{total.sqnr_db:.2f}", f"{worst.sqnr_db:.2f}"
    rate = f"{speed:.0f}" if speed >= 100 else f"{speed:.3g}"
    return [score.scheme.name, *figures, worst.name, rate, *(eval_kv.cells(quality) if quality else ())]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _skipped(result: Evaluation) -> list[str]:
    names = defaultdict(list)
    for name, reason in result.skipped.items():
        names[reason].append(name)
    return [
        f"Skipped {counted(len(found), 'tensor')} with {reason}: {found[0]}{', ...' if found[1:] else ''}"
        for reason, found in names.items()
    ]


def _as_json(
    result: Evaluation, left_out: dict[str, str], qualities: Qualities, nearest: Qualities
) -> dict[str, Any]:
    return {
        "throughput_counts": THROUGHPUT,
        "schemes": [
            {
                "name": score.scheme.name,
                **_figures(score.total),
                **(_quality(qualities[score.scheme]) if qualities else {}),
                **({"nearest": _quality(nearest[score.scheme])} if nearest else {}),
                "worst_tensor": {"name": score.worst.name, **_figures(score.worst)},
                "tensors": [{"name": each.name, **_figures(each)} for each in score.tensors],
            }
            for score in result.scores
        ],
        "skipped_schemes": left_out,
        "skipped_tensors": result.skipped,
    }


def _caches_as_json(rows: list[eval_kv.Row]) -> dict[str, Any]:
    return {
        "kv": [
            {
                "name": row.cache.name,
                "weights": row.weights.name if row.weights else None,
                "bits_per_value": row.bits_per_value,
                **_quality(row.quality),
            }
            for row in rows
        ]
    }


def _quality(quality: Quality) -> dict[str, float | None]:
    return {key: _finite(n) for key, n in asdict(quality).items()}


def _figures(measured: Measurement) -> dict[str, Any]:
    """JSON has no Inf or NaN, so such an SQNR is null, and `exact` and `finite` say which it was."""
    return {
        "values": measured.values,
        "stored_bytes": measured.stored_bytes,
        "bits_per_value": measured.bits_per_value,
        "sqnr_db": _finite(measured.sqnr_db),
        "exact": measured.noise == 0,
        "finite": math.isfinite(measured.noise),
        "gigabytes_per_second": measured.gigabytes_per_second,
    }
