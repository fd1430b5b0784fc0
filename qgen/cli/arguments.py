"""Arguments that several commands take."""

import argparse
import os
from collections.abc import Iterable

import torch

import qgen
from qgen.runtime.core.archs import TARGETS, capability, check_arch
from qgen.runtime.core.scheme import Scheme
from qgen.verify.named import IN_FILE, Named

SCHEME_HELP = 'a built-in name, "name(size=64)", a spec file for all its schemes, or FILE:NAME for one'

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def schemes_from(words: Iterable[str]) -> list[Scheme]:
    """The schemes that the words name, built, in order and without repeats."""
    return list(dict.fromkeys(named.scheme() for named in named_by(words)))


def one_scheme(word: str) -> Scheme:
    [named, *others] = named_by([word])
    if others:
        raise ValueError(f"{word} has several schemes: name one, as in {word}:{named.scheme()}")
    return named.scheme()


def named_by(words: Iterable[str]) -> list[Named]:
    return list(dict.fromkeys(named for word in words for named in _named_by(word)))


def _named_by(word: str) -> list[Named]:
    if word in qgen.schemes():
        return [Named(word)]
    if match := IN_FILE.fullmatch(word):
        return [Named(match["name"], match["file"])] if match["name"] else named_in(match["file"])
    # The loader says what is wrong with a path that is not a spec's.
    return named_in(word) if os.path.isfile(word) or "/" in word.partition("(")[0] else [Named(word)]


def named_in(file: str) -> list[Named]:
    names = list(qgen.load_spec(file))
    if not names:
        raise ValueError(
            f"{file} has no scheme that runs without arguments; name one as FILE:NAME(ARGUMENTS)"
        )
    return [Named(name, file) for name in names]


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
    """An argument type: architectures between commas, or "all", or "none"."""
    if word in ("all", "none"):
        return TARGETS if word == "all" else ()
    return tuple(dict.fromkeys(arch(each.strip()) for each in word.split(",")))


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
