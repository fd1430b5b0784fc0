"""Explain a scheme, or with --target print its whole kernel as a file that needs no qgen."""

import argparse
import math
import re
import sys
from pathlib import Path

from qgen.cli import arguments, facts, saving, standalone
from qgen.cli.output import say, warn
from qgen.compiler.named import producer_from, schemes_from
from qgen.dsl.ir.program import Field
from qgen.runtime.core.archs import CPU, arch_of
from qgen.runtime.core.layouts import LAYOUTS
from qgen.runtime.core.scheme import Scheme, Variant
from qgen.runtime.jit import backends
from qgen.verify import compiling

SUFFIXES = {"cuda": ".cu", "triton": ".py", "cpu": ".cpp", "torch": ".py"}
DEFAULT_ARCH = "sm90"
MOST_VALUES = 2**48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scheme", metavar="SCHEME", help=arguments.SCHEME_HELP)
    parser.add_argument("--target", choices=SUFFIXES, help="print the kernel in this language")
    add = parser.add_argument_group("with --target").add_argument
    add("--op", choices=("quantize", "dequantize"), help="default: quantize, if the scheme can")
    add("--producer", metavar="NAME", help="fuse this into the quantizer: a built-in name, or FILE:NAME")
    add("--dtype", choices=arguments.DTYPES, help="of the plain tensor; default: bf16")
    add("--shape", type=_shape, metavar="ROWS,COLUMNS", help="default: 4096,4096")
    add("--layout", choices=LAYOUTS, help="of the scales; default: row_major")
    add("--arch", type=arguments.arch, help=f"default: this machine's GPU, or {DEFAULT_ARCH}")
    add("--out", type=Path, metavar="DIR", help="write each file there instead of printing it")


def _shape(word: str) -> tuple[int, ...]:
    shape = tuple(map(arguments.positive, re.split("[,x]", word)))
    if math.prod(shape) > MOST_VALUES:
        raise argparse.ArgumentTypeError(f"{word} is more than any GPU holds")
    return shape


def run(args: argparse.Namespace) -> int:
    schemes = schemes_from([args.scheme])
    if args.target is None:
        for option in ("op", "producer", "dtype", "shape", "layout", "arch", "out"):
            if getattr(args, option) is not None:
                raise ValueError(f"--{option} needs --target")
        say("\n\n".join(map(_explanation, schemes)))
        return 0
    if len(schemes) > 1:
        names = ", ".join(scheme.name for scheme in schemes)
        raise ValueError(f"{args.scheme} has {names}: name one, as in {args.scheme}:{schemes[0].name}")
    files = {name: saving.signed(name, text) for name, text in _files(schemes[0], args).items()}
    if args.out:
        saving.save(files, args.out)
        for name in files:
            say(str(args.out / name))
    elif len(files) == 1:
        sys.stdout.write(*files.values())
    else:
        for name, text in files.items():
            sys.stdout.write(f"// ======== {name} ========\n{text}\n")
    if len(files) > 1:
        advice = "" if args.out else "; --out DIR saves them apart"
        warn(f"This takes {len(files)} passes, to be run in order. Each is a file of its own{advice}.")
    return 0


def _files(scheme: Scheme, args: argparse.Namespace) -> dict[str, str]:
    stem = re.sub(r"\W+", "_", scheme.name).strip("_")
    if args.producer and (args.target == "torch" or args.op == "dequantize"):
        raise ValueError("--producer needs a CUDA, Triton or CPU quantizer")
    if args.target == "torch":  # one file serves both ops and every dtype, shape and branch
        return {f"{stem}_torch.py": standalone.reference(scheme)}
    if reason := compiling.cannot_compile("triton") if args.target == "triton" else None:
        raise ValueError(f"cannot write a Triton kernel: {reason}")
    present = arch_of(arguments.device_from(None))
    arch = args.arch or (present if present and args.target in backends.preference(present) else DEFAULT_ARCH)
    if args.target == CPU and args.arch:
        raise ValueError("--arch names a GPU, and so does not go with --target cpu")
    if args.target == CPU:
        arch = CPU
    elif args.target not in backends.preference(arch):
        raise ValueError(f"there are no {args.target} kernels for {arch}; use --target triton")
    op = args.op or ("quantize" if scheme.on(arch).quantizer else "dequantize")
    shape, dtype = args.shape or compiling.SHAPE, arguments.DTYPES[args.dtype or "bf16"]
    layout = args.layout or "row_major"
    called = producer_from(args.producer) if args.producer else op
    impl, problem = compiling.dry_run(
        scheme, called, compiling.Target(args.target, arch), shape, dtype, layout
    )
    texts = impl.code.sources(problem)
    passes = [f"_pass{number + 1}" for number in range(len(texts))] if len(texts) > 1 else [""]
    return {f"{stem}_{called}{each}{SUFFIXES[args.target]}": t for each, t in zip(passes, texts, strict=True)}


def _explanation(scheme: Scheme) -> str:
    default, *branches = scheme.variants
    usual = _properties(default)
    lines = [f"{scheme.name}: {scheme.description}" if scheme.description else scheme.name, ""]
    lines += [f"  {label:<16}{text}" for label, text in usual]
    for variant in branches:
        changed = [f"{label} {text}" for label, text in _properties(variant) if (label, text) not in usual]
        lines.append(f"  {'on ' + ', '.join(variant.archs):<15} {'; '.join(changed) or 'other arithmetic'}")
    return "\n".join([*lines, "", scheme.text.rstrip()])


def _properties(variant: Variant) -> list[tuple[str, str]]:
    found = [
        ("codes", f"{facts.code_format(variant)}, {variant.bits} bits"),
        ("granularity", str(variant.levels[0])),
        ("bits per value", facts.bits_per_value(variant)),
        *(("field", _field(variant, field)) for field in variant.fields),
    ]
    for declared in variant.inputs:
        default = "required" if declared.default is None else f"default {declared.default:g}"
        found.append(("input", f"{declared.name}: f32 per {declared.level}, {default}"))
    if variant.record:
        found.append(("record", f"{variant.record.span} values in {variant.record.size} bytes"))
    if variant.quantizer is None:
        found.append(("ops", "decode only"))
    return found


def _field(variant: Variant, field: Field) -> str:
    place = "" if field in variant.separate_fields else ", in the record"
    givable = ", can be given" if field.name in variant.arguments else ""
    return f"{field.name}: {field.format.name} per {field.level}{place}{givable}"
