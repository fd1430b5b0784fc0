"""Quantize a checkpoint's linear layers. Under torchrun the ranks share out the shards."""

import argparse
import functools
import re
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from qgen import checkpoints, converting, pretrained
from qgen.checkpoints.conversion import SHARD_BYTES
from qgen.checkpoints.plan import Plan
from qgen.checkpoints.staging import Ranks
from qgen.cli import arguments, processes
from qgen.cli.output import counted, progress, say
from qgen.compiler.named import one_scheme, schemes_from
from qgen.models import calibration, chain
from qgen.runtime.core.scheme import Scheme
from qgen.sharding import shared_fields
from qgen.streaming import Streamed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, a safetensors or GGUF file, or a Hugging Face name")
    add("dest", metavar="DEST", help="a folder, or a .safetensors file")
    add(
        "--scheme",
        required=True,
        action="append",
        help="of the weights: a built-in name, a spec file or FILE:NAME",
    )
    add("--bits", type=_bits, help="mix several --scheme for the least damage at so many bits a value")
    add("--activations", metavar="SCHEME", help="of the layers' inputs; default: they stay as they are")
    add(
        "--calibrate",
        metavar="TEXT_FILE",
        help="round the weights for this text, and find static scales on it",
    )
    add("--nearest", action="store_true", help="with --calibrate, still round the weights to nearest")
    add("--kv", action="store_true", help="save scales for an FP8 KV cache")
    add("--context", type=arguments.positive, default=512, metavar="TOKENS", help="of the text, at a time")
    add(
        "--skip",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="layers to leave, such as 'layers.0'",
    )
    add("--format", choices=("auto", "compressed-tensors", "qgen"), default="auto")
    add("--shard-size", type=_size, default=SHARD_BYTES, metavar="SIZE", help="such as 500MB; default: 2GB")
    add("--overwrite", action="store_true", help="replace DEST, if it holds only what qgen wrote")
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")


def _size(word: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMG])(I?))?B?", word.strip().upper())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " KMG".index(match[2] or " "))
    if not size:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB, not {word!r}")
    return size


def _bits(word: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", word):
        raise argparse.ArgumentTypeError(f"expected a number of bits such as 4.5, not {word!r}")
    return float(word)


def _schemes(args: argparse.Namespace) -> list[Scheme]:
    if args.bits is None:
        if len(args.scheme) > 1:
            raise ValueError("several --scheme need --bits, the size of their mix")
        return [one_scheme(args.scheme[0])]
    if not args.calibrate or args.format == "compressed-tensors":
        raise ValueError("--bits needs --calibrate, to measure each layer on, and writes qgen's own format")
    for each in (schemes := schemes_from(args.scheme)):
        if reason := each.variants[0].cannot_quantize:
            raise ValueError(f"cannot convert with {each}: {reason}")
    return schemes


def run(args: argparse.Namespace) -> int:
    schemes = _schemes(args)
    activations = args.activations and one_scheme(args.activations)
    static = (
        activations if args.calibrate and activations and shared_fields(activations.variants[0]) else None
    )
    if args.kv and not args.calibrate:
        raise ValueError("--kv needs --calibrate")
    if args.nearest and not (static or args.kv or args.bits):
        raise ValueError(
            "--nearest needs --calibrate, with --bits, --kv or --activations with a per-tensor scale"
        )
    text = args.calibrate and pretrained.read_text(args.calibrate)
    device, calibrates = processes.own_device(args), bool(args.calibrate and not args.nearest)
    mixed = None if args.bits is None else (schemes, args.bits)
    steps = 1 + calibrates + (1 + calibrates * len(schemes) if mixed else 0)
    with (
        processes.ranks() as ranks,
        processes.interruptible(),
        progress(steps, quiet=ranks.rank > 0) as advance,
    ):

        def refine(plan: Plan, ranks: Ranks) -> AbstractContextManager[None]:
            windows, dest = pretrained.windows(plan.source, text, args.context), Path(args.dest).expanduser()
            return converting.refined(plan, ranks, windows, dest, device, advance, calibrates, mixed)

        done = checkpoints.convert(
            args.source,
            args.dest,
            schemes[0],
            activations=activations,
            calibration=functools.partial(_static_scales, args, text, schemes[0], static, device)
            if static or args.kv
            else None,
            refine=refine if calibrates or mixed else None,
            skip=args.skip,
            format=args.format if args.bits is None else "qgen",
            shard_bytes=args.shard_size,
            overwrite=args.overwrite,
            device=device,
            group=ranks.group,
            advance=advance,
        )
    if not ranks.rank:
        weights = counted(len(done.quantized), "weight")
        files = f"{done.size / 1e6:,.1f} MB in {counted(len(done.files), 'file')}"
        scheme = "a mix" if args.bits else schemes[0]
        say(f"Wrote {args.dest}: {weights} in {scheme}, {files}, as {done.format}.")
        for note in done.notes:
            say(note)
    return 0


def _static_scales(
    args: argparse.Namespace, text: str, weights: Scheme, inputs: Scheme | None, device: torch.device
) -> calibration.Calibration:
    source = checkpoints.load(args.source)
    if args.nearest and args.bits is None:  # the whole model, as its blocks need not be a chain
        model, windows = pretrained.model_and_windows(source, text, args.context, device)
        return calibration.calibrate(model, windows, inputs, kv=args.kv)
    windows = [each.to(device) for each in pretrained.windows(source, text, args.context)]
    streamed = Streamed.of(source, weights, device)
    run = functools.partial(chain.outputs, streamed.model, streamed.blocks, loaded=streamed.loaded)
    with streamed.around():
        return calibration.static_scales(streamed.model, windows, inputs, args.kv, run)
