"""Write a Python package, with its CUDA, Triton and PyTorch code, for each scheme and producer.

With --arch, also compile their kernels, for a process with QGEN_KERNELS set to find.
"""

import argparse
import itertools
import keyword
import os
import re
from pathlib import Path

import qgen
from qgen.aot import building
from qgen.aot.calls import OPS, Use
from qgen.cli import arguments
from qgen.cli.output import counted, progress, say, warn
from qgen.compiler import build
from qgen.compiler.named import Named, named_in, one_scheme
from qgen.dsl import library
from qgen.runtime.core.layouts import LAYOUTS
from qgen.runtime.jit import cache
from qgen.verify import compiling

DEFAULT_OUT = Path("qgen_schemes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "specs",
        nargs="*",
        metavar="SPEC",
        help="a .qg or .yaml file, or with --arch a built-in scheme; with none, the built-ins",
    )
    add("--out", type=Path, metavar="DIR", help=f"default: {DEFAULT_OUT}, or qgen's own for the built-ins")
    add("--check", action="store_true", help="write nothing, and fail if the output is stale")
    add("--arch", type=arguments.archs, default=(), metavar="sm90,...|all", help="also compile for these")
    add("--jobs", type=arguments.positive, metavar="N", help="compilers to run at once; default: one a core")
    add = parser.add_argument_group("what --arch compiles").add_argument
    add(
        "--ops",
        type=_words,
        default=["quantize", "dequantize"],
        help=f"some of {','.join(OPS)} and producers",
    )
    add("--width", type=_widths, default=[4096], metavar="K,...", help="of a row, a head or the hidden size")
    add("--dtype", nargs="+", choices=arguments.DTYPES, default=["bf16"])
    add(
        "--layout",
        nargs="+",
        choices=LAYOUTS,
        default=["row_major"],
        help="of scales, but not of weights' or caches'",
    )
    add(
        "--given",
        type=_words,
        default=[],
        metavar="NAME,...",
        help="what calls pass as tensors, such as scale",
    )
    add("--activations", metavar="SCHEME", help="of matmul and moe; default: they are not quantized")
    add("--experts", type=_widths, default=Use.experts, metavar="COUNT,INNER", help="of moe")


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _widths(text: str) -> list[int]:
    return list(map(arguments.positive, _words(text)))


def _uses(args: argparse.Namespace) -> list[Use]:
    for op in args.ops:
        if op not in OPS and op not in qgen.producers() and ":" not in op:
            raise ValueError(
                f"there is no op {op!r}; use {', '.join((*OPS, *qgen.producers()))} or FILE:PRODUCER"
            )
    if len(args.experts) != 2:
        raise ValueError("--experts takes their count and their inner size, as in 64,1024")
    activations = one_scheme(args.activations) if args.activations else None
    return [
        Use(op, width, arguments.DTYPES[dtype], layout, tuple(args.given), activations, tuple(args.experts))
        for op, width, dtype, layout in itertools.product(args.ops, args.width, args.dtype, args.layout)
    ]


def run(args: argparse.Namespace) -> int:
    built_in = [word for word in args.specs if word in qgen.schemes() or re.fullmatch(r"\w+\(.*\)", word)]
    if built_in and not args.arch:
        raise ValueError(
            f"build takes spec files, and {built_in[0]} is already built: see `qgen show {built_in[0]}`"
        )
    specs, uses = [word for word in dict.fromkeys(args.specs) if word not in built_in], _uses(args)
    if args.specs:
        schemes = [named for spec in specs for named in _schemes_in(spec)]
        files, folder = build.spec_files(specs), args.out or DEFAULT_OUT
    else:
        schemes = [Named(name) for name in library.builtins().names]
        files, folder = build.built_in_files(), args.out or build.BUILT_INS
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder: choose another --out")
    if args.check and (stale := build.stale(files, folder)):
        listed = "".join(f"\n  {folder / path}" for path in stale)
        warn(f"qgen: {counted(len(stale), 'file')} out of date; run this again without --check:{listed}")
        return 1
    # Compiling comes first, so that a failure leaves the earlier output whole.
    if args.arch and (compiled := [*schemes, *map(Named, built_in)]):
        if not args.check:
            _build_kernels(compiled, uses, args)
        elif not _compile(compiled, args.arch, args.jobs):
            return 1
    if not files:
        return 0
    producers = len({path.parent for path in files} - {Path()}) - len({named.reference for named in schemes})
    made = counted(len(schemes), "scheme") + (f" and {counted(producers, 'producer')}" if producers else "")
    if args.check:
        say(f"{folder} is up to date: {made}.")
        return 0
    changed = build.write(files, folder)
    say(f"Built {made} in {folder}: {counted(len(changed), 'file')} changed.")
    if args.specs:
        say(_how_to_import(folder, next(iter(files)).parent.name))
    return 0


def _schemes_in(spec: str) -> list[Named]:
    found = library.load(spec)
    return [] if found.producer_names and not found.names else named_in(spec)


def _build_kernels(schemes: list[Named], uses: list[Use], args: argparse.Namespace) -> None:
    out = args.out or DEFAULT_OUT
    with progress(1) as advance:
        built = building.build(schemes, uses, args.arch, out / cache.BUILT, args.jobs, advance)
    say(f"{counted(built.kernels, 'kernel')} for {', '.join(args.arch)}, {built.new} of them new.")
    say(f"To use them, set QGEN_KERNELS={out.resolve()}")


def _compile(schemes: list[Named], archs: tuple[str, ...], jobs: int | None) -> bool:
    targets = compiling.targets(archs)
    for target in targets:
        if reason := compiling.cannot_compile(target.backend):
            raise ValueError(f"cannot compile {target}: {reason}. Install qgen with its `compilers` extra.")
    tasks, failed = [(named, target) for named in schemes for target in targets], 0
    with progress(len(tasks)) as advance:
        for (named, target), failure in zip(tasks, compiling.failures(tasks, jobs), strict=True):
            advance(f"{named.reference}, {target}", 1)
            if failure:
                failed += 1
                warn(f"{named.reference} does not compile with {target}: {failure}")
    if failed:
        warn(f"qgen: {failed} of {len(tasks)} compiles failed")
    else:
        say(f"Compiled {counted(len(schemes), 'scheme')} with {compiling.listed(targets)}.")
    return not failed


def _how_to_import(folder: Path, name: str) -> str:
    packages = Path(os.path.relpath(folder)).parts
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in packages):
        where, start = "From this folder", f"from {'.'.join(packages)} " if packages else ""
    else:
        where, start = f"With {folder.resolve()} on PYTHONPATH", ""
    return f"{where}:\n\n    {start}import {name}\n    help({name})"
