"""Write a Python package, with its CUDA, Triton and PyTorch code, for each scheme and producer."""

import argparse
import keyword
import os
from pathlib import Path

import qgen
from qgen import build
from qgen.cli import arguments
from qgen.cli.output import counted, progress, say, warn
from qgen.dsl import library
from qgen.verify import compiling
from qgen.verify.named import Named

DEFAULT_OUT = Path("qgen_schemes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("specs", nargs="*", metavar="SPEC", help="a .qg or .yaml file; with none, the built-ins are built")
    add("--out", type=Path, metavar="DIR", help=f"default: {DEFAULT_OUT}, or qgen's own for the built-ins")
    add("--check", action="store_true", help="write nothing, and fail if the output is stale")
    add("--arch", type=arguments.archs, default=(), metavar="sm90,...|all", help="also compile for these")
    add("--jobs", type=arguments.positive, metavar="N", help="compilers to run at once; default: one a core")


def run(args: argparse.Namespace) -> int:
    if built_in := [spec for spec in args.specs if spec in qgen.schemes()]:
        raise ValueError(
            f"build takes spec files, and {built_in[0]} is already built: see `qgen show {built_in[0]}`"
        )
    if args.specs:
        schemes = [named for spec in dict.fromkeys(args.specs) for named in _schemes_in(spec)]
        files, folder = build.spec_files(args.specs), args.out or DEFAULT_OUT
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
    if args.arch and schemes and not _compile(schemes, args.arch, args.jobs):
        return 1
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
    return [] if found.producer_names and not found.names else arguments.named_in(spec)


def _compile(schemes: list[Named], archs: tuple[str, ...], jobs: int | None) -> bool:
    targets = compiling.targets(archs)
    for target in targets:
        if obstacle := compiling.obstacle(target.backend):
            raise ValueError(f"cannot compile {target}: {obstacle}. Install qgen-kernels[compilers].")
    tasks, failed = [(named, target) for named in schemes for target in targets], 0
    with progress(len(tasks)) as advance:
        for (named, target), failure in zip(tasks, compiling.failures(tasks, jobs), strict=True):
            advance(f"{named.reference}, {target}", 1)
            if failure:
                failed += 1
                warn(f"{named.reference} does not compile with {target}: {failure}")
    if failed:
        warn(f"qgen: {failed} of {len(tasks)} compiles failed; nothing was written")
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
