"""Quantize a checkpoint's linear layers. Under torchrun the ranks share out the shards."""

import argparse
import contextlib
import datetime
import functools
import os
import re
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from qgen import checkpoints, converting, pretrained
from qgen.checkpoints.conversion import SHARD_BYTES
from qgen.checkpoints.plan import Plan
from qgen.checkpoints.staging import Ranks
from qgen.cli import arguments
from qgen.cli.output import counted, progress, say
from qgen.compiler.named import one_scheme, schemes_from
from qgen.models import calibration
from qgen.models.blockwise import Advance
from qgen.runtime.core.scheme import Scheme
from qgen.sharding import shared_fields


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
    if args.device is None and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    device = arguments.device_from(args.device)
    with (
        _ranks() as group,
        _interruptible(),
        progress(
            1 + bool(args.calibrate and not args.nearest) + len(schemes) * bool(args.bits),
            quiet=group is not None and dist.get_rank() > 0,
        ) as advance,
    ):
        done = checkpoints.convert(
            args.source,
            args.dest,
            schemes[0],
            activations=activations,
            calibration=functools.partial(_calibrate, args, text, static, device)
            if static or args.kv
            else None,
            refine=functools.partial(_refined, args, schemes, text, device, advance)
            if args.calibrate
            else None,
            skip=args.skip,
            format=args.format if args.bits is None else "qgen",
            shard_bytes=args.shard_size,
            overwrite=args.overwrite,
            device=device,
            group=group,
            advance=advance,
        )
        first = group is None or dist.get_rank() == 0
    if first:
        weights = counted(len(done.quantized), "weight")
        files = f"{done.size / 1e6:,.1f} MB in {counted(len(done.files), 'file')}"
        scheme = "a mix" if args.bits else schemes[0]
        say(f"Wrote {args.dest}: {weights} in {scheme}, {files}, as {done.format}.")
        for note in done.notes:
            say(note)
    return 0


@contextlib.contextmanager
def _refined(
    args: argparse.Namespace,
    schemes: list[Scheme],
    text: str,
    device: torch.device,
    advance: Advance,
    plan: Plan,
    ranks: Ranks,
) -> Iterator[None]:
    windows = pretrained.windows(plan.source, text, args.context)
    if args.bits is not None:
        converting.mix(plan, schemes, args.bits, not args.nearest, windows, device, ranks, advance)
    dest = Path(args.dest).expanduser()
    with (
        contextlib.nullcontext()
        if args.nearest
        else converting.rounding(plan, windows, dest, device, ranks, advance)
    ):
        yield


def _calibrate(
    args: argparse.Namespace, text: str, scheme: Scheme | None, device: torch.device
) -> calibration.Calibration:
    model, windows = pretrained.model_and_windows(checkpoints.load(args.source), text, args.context, device)
    return calibration.calibrate(model, windows, scheme, kv=args.kv)


@contextlib.contextmanager
def _ranks() -> Iterator["dist.ProcessGroup | None"]:
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_ADDR" not in os.environ:
        yield None
        return
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))  # a rank with no shard waits for all
    try:
        yield dist.group.WORLD
        dist.barrier()  # else gloo's thread may still be freeing a tensor as Python ends, which aborts
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A request to terminate cleans up, as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
            )
        yield
