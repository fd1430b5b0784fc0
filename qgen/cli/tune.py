"""Time a matmul's launch shapes on this GPU, and save the best for qgen.matmul to use."""

import argparse
from dataclasses import replace

import torch

import qgen
from qgen.bench import matmuls
from qgen.cli.arguments import DTYPES, device_from, device_name, positive
from qgen.cli.output import progress, say, table
from qgen.compiler.named import one_scheme
from qgen.runtime.kernels.gemm import tuning
from qgen.runtime.ops import launchers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="ACTIVATIONS", help="a scheme, or bf16 or fp16")
    add("b", metavar="WEIGHTS", help="a scheme")
    add("--weights", type=_pair, nargs="+", required=True, metavar="N,K", help="the shapes of the weights")
    add("--rows", type=positive, nargs="+", default=matmuls.ROWS, metavar="M", help="the numbers of tokens")
    add("--device", help="such as cuda:1")


def _pair(word: str) -> tuple[int, ...]:
    sizes = tuple(map(positive, word.replace("x", ",").split(",")))
    if len(sizes) != 2:
        raise argparse.ArgumentTypeError(f"expected N,K, not {word!r}")
    return sizes


def run(args: argparse.Namespace) -> int:
    a, b, device = DTYPES.get(args.a) or one_scheme(args.a), one_scheme(args.b), device_from(args.device)
    if device.type != "cuda":
        raise ValueError("tune times kernels on a GPU, and there is none to use")
    path, rows = tuning.path_of(device), []
    tuning.read(path)  # one that cannot be added to fails now, not after the work
    cases = [matmuls.Case(a, b, m, n, k) for n, k in args.weights for m in args.rows]
    sample = qgen.empty(b, (16, 128), device=device)
    if cases[0].prepared(sample) is not sample:
        cases = [replace(case, prepares=False) for case in cases] + cases
    with torch.cuda.device(device), progress(len(cases)) as advance:
        for case in cases:
            times = dict(matmuls.search(case, device))
            if not times:
                raise ValueError(f"no launch shape runs {case.label} on this GPU")
            best, (x, [weights, *_]) = min(times, key=times.__getitem__), case.as_multiplied(device)
            tuning.save(path, matmuls.problem_of(x, weights)[0].key, case.m, best)
            shape = f"{best.backend}, {best.block_m} x {best.block_n} x {best.block_k}"
            size = f"{case.m} x {case.n} x {case.k}" + ", prepared" * isinstance(weights, qgen.PreparedTensor)
            rows.append([size, shape, f"{next(iter(times.values())):.1f}", f"{times[best]:.1f}"])
            advance(case.label, 1)
    launchers.forget()
    say(f"{cases[0].pair} on {device_name(device)}\n")
    table(["M x N x K", "best tile", "default, us", "best, us"], rows, numeric=["default, us", "best, us"])
    say(f"\nSaved in {path}.")
    return 0
