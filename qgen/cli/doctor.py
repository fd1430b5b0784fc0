"""Say which devices and backends work here, and why, and run a small tensor through each."""

import argparse
import os
import platform
from importlib import metadata

import torch

import qgen
from qgen.cli import arguments
from qgen.cli.output import say
from qgen.runtime.core.archs import arch_of
from qgen.runtime.jit import backends, cache, cxx, nvrtc
from qgen.runtime.kernels import attention, convert, gemm, moe
from qgen.verify import compiling

IMPLS = (*convert.IMPLS, *gemm.IMPLS, *moe.IMPLS, *attention.IMPLS)
SCHEME = "fp8_group128"
SHAPE = (3, 300)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    about = {
        "qgen": _version("qgen-kernels") or "a checkout that is not installed",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, {_torch_build()}",
        "Triton": _version("triton") or compiling.cannot_compile("triton") or "installed",
        "NVRTC": nvrtc.unavailable() or nvrtc.version(),
        "C++": cxx.cannot_compile()
        or f"{cxx.compiler()}, for {cxx.instructions()} on {cxx.threads()} threads",
        "cache": _cache(),
    }
    for label, text in about.items():
        say(f"{label:<8}{text}")
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    devices = [*(torch.device("cuda", index) for index in gpus), torch.device("cpu")]
    healthy = [_examine(device) for device in devices]
    if not gpus:
        built = torch.version.cuda or torch.version.hip
        say(f"\nNo GPU: {'torch finds none; check the driver' if built else 'this torch cannot use one'}.")
    return 0 if all(healthy) else 1


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _torch_build() -> str:
    if torch.version.hip:
        return f"built for ROCm {torch.version.hip}"
    return f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built for the CPU only"


def _cache() -> str:
    folder = cache.folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return f"{folder} (QGEN_CACHE_DIR moves it)"
    return f"{folder} cannot be written, so each process compiles afresh; set QGEN_CACHE_DIR"


def _examine(device: torch.device) -> bool:
    arch, healthy = arch_of(device), True
    say(f"\n{arguments.device_name(device)}{f', {arch}' if arch else ''}")
    reasons = {name: backend.unavailable(device) for name, backend in backends.BACKENDS.items()}
    for name, reason in reasons.items():
        if reason:
            say(f"  {name:<8}cannot run: {reason}")
        elif failure := _trial(name, device):
            say(f"  {name:<8}FAILS: {failure}")
            healthy = False
        else:
            say(f"  {name:<8}works: {SCHEME} on {list(SHAPE)} gives the right values")
            say(f"  {'':<8}has {', '.join(str(impl) for impl in IMPLS if impl.backend == name)}")
    order = backends.preference(arch)
    default = next(name for name in order if not reasons[name])
    why = (
        f"the first of {', '.join(order)} that can run"
        if order[1:]
        else "as there are no kernels for this device"
    )
    say(f"  default {default}, {why}")
    return healthy


def _trial(backend: str, device: torch.device) -> str | None:
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()
    try:
        q = qgen.quantize(x.to(device), SCHEME, backend=backend)
        found = qgen.dequantize(q, backend=backend).cpu()
        expected = qgen.dequantize(qgen.quantize(x, SCHEME, backend="torch", arch=arch_of(device)))
    except Exception as error:
        if os.environ.get("QGEN_DEBUG") == "1":
            raise
        return compiling.summary(error)
    if not torch.equal(found, expected):
        return "its values differ from those of the reference on the CPU"
    return None if torch.allclose(found, x.float(), rtol=2**-4, atol=1e-4) else "its values are far off"
