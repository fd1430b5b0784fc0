"""Architectures: which one a device is, and what each can do."""

import functools
import os
import re

import torch

TARGETS = ("sm80", "sm89", "sm90", "sm100", "sm120", "gfx942", "gfx950")
"""The architectures that qgen's kernels are compiled for in its tests."""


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


def capability(arch: str | None) -> int:
    """The compute capability of an NVIDIA architecture, such as 90, and 0 for any other."""
    return int(arch[2:]) if arch and arch.startswith("sm") else 0


def dependent_launch(device: torch.device) -> bool:
    """Whether a kernel may start while the one before it drains. It still waits before it reads or writes."""
    return capability(arch_of(device)) >= 90 and os.environ.get("QGEN_DEPENDENT_LAUNCH") != "0"


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"
