"""Architectures: which one a device is, and the one table of what each can do."""

import functools
import os
import re
from dataclasses import dataclass, replace

import torch

TARGETS = ("sm80", "sm89", "sm90", "sm100", "sm120", "gfx942", "gfx950")
"""The architectures that qgen's kernels are compiled for in its tests."""
CPU = "cpu"
"""In a list of what to compile for. To an op, the CPU's architecture is None."""


@dataclass(frozen=True)
class Arch:
    shared_bytes: int = 64 << 10
    """The most that one block may have."""
    warp_size: int = 32
    ptx: bool = False
    """It takes the PTX of sm80."""
    fp8_casts: bool = False
    triton_fp8_casts: bool = False
    """Triton's round twice on sm89."""
    fp8_mma: tuple[str, ...] = ()
    """The formats that its tensor cores multiply."""
    block_scaled_mma: bool = False
    """Every supported Triton can emit it."""
    dependent_launch: bool = False
    wgmma: bool = False


_AMPERE = Arch(99 << 10, ptx=True)
_ADA = replace(_AMPERE, fp8_casts=True, fp8_mma=("e4m3", "e5m2"))
_LATER = replace(_ADA, triton_fp8_casts=True, dependent_launch=True)
ARCHS = {
    "sm80": replace(_AMPERE, shared_bytes=163 << 10),
    "sm86": _AMPERE,
    "sm87": _AMPERE,
    "sm89": _ADA,
    "sm90": replace(_LATER, shared_bytes=227 << 10, wgmma=True),
    "sm100": replace(_LATER, shared_bytes=227 << 10, block_scaled_mma=True),
    "sm103": replace(_LATER, shared_bytes=227 << 10, block_scaled_mma=True),
    "sm120": replace(_LATER, block_scaled_mma=True),
    "gfx942": Arch(warp_size=64, fp8_mma=("e4m3fnuz",)),
    "gfx950": Arch(160 << 10, 64, fp8_mma=("e4m3", "e5m2")),
}


def features(arch: str | None) -> Arch:
    """An architecture that the table lacks gets what all of its family have."""
    if arch in ARCHS:
        return ARCHS[arch]
    if capability(arch) >= 80:
        return _LATER if capability(arch) >= 90 else _AMPERE
    return Arch(warp_size=64 if arch and arch.startswith("gfx9") else 32)


def arch_of(device: torch.device) -> str | None:
    """Such as "sm90" or "gfx942"; None for anything but an NVIDIA or AMD GPU."""
    if device.type != "cuda":
        return None
    return _gpu_arch(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_arch(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return str(properties.gcnArchName).split(":")[0]
    return f"sm{properties.major}{properties.minor}"


def check_arch(arch: str | None) -> str | None:
    if arch is not None and not (isinstance(arch, str) and re.fullmatch(r"sm\d{2,3}|gfx[0-9a-f]{3,4}", arch)):
        raise ValueError(f"arch must be a name such as {', '.join(TARGETS)}; not {arch!r}")
    return arch


def as_option(target: str) -> str | None:
    return None if target == CPU else target


def capability(arch: str | None) -> int:
    """The compute capability of an NVIDIA architecture, such as 90, and 0 for any other."""
    return int(arch[2:]) if arch and arch.startswith("sm") else 0


def dependent_launch(arch: str | None) -> bool:
    """Whether a kernel may start while the one before it drains. It still waits before it reads or writes."""
    return features(arch).dependent_launch and os.environ.get("QGEN_DEPENDENT_LAUNCH") != "0"


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"
