"""Arguments that several commands take."""

import argparse

import torch

from qgen.runtime.core.archs import CPU, TARGETS, capability, check_arch

SCHEME_HELP = 'a built-in name, "name(size=64)", a spec file for all its schemes, or FILE:NAME for one'

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def arch(word: str) -> str:
    """An argument type: an architecture that qgen has kernels for."""
    try:
        check_arch(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if word.startswith("sm") and capability(word) < 80:
        raise argparse.ArgumentTypeError(f"qgen's kernels need sm80 or later, not {word}")
    return word


def archs(word: str) -> tuple[str, ...]:
    """An argument type: architectures between commas, or "all", or "none". "cpu" is this machine's."""
    if word in ("all", "none"):
        return TARGETS if word == "all" else ()
    words = (each.strip() for each in word.split(","))
    return tuple(dict.fromkeys(each if each == CPU else arch(each) for each in words))


def positive(word: str) -> int:
    """An argument type."""
    if not word.strip().isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {word!r}")
    return int(word)


def device_from(word: str | None) -> torch.device:
    """The device of that name, or else the best one present."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if word in (None, "cuda") and gpus:
        return torch.device("cuda", torch.cuda.current_device())
    if word is not None and word not in present:
        raise ValueError(f"there is no device {word!r} here; use {' or '.join(present)}")
    return torch.device(word or "cpu")


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
