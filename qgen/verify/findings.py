"""What verifying a scheme finds."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from qgen.verify.compiling import Target

Topic = Literal["zero", "tiny", "huge", "ordinary", "codes", "non-finite", "backends", "compiling"]

MOST_SHOWN = 16


@dataclass(frozen=True)
class Finding:
    fault: bool
    """False for a note: something that a format cannot help, or that may be meant."""
    topic: Topic
    message: str
    x: torch.Tensor | None = field(default=None, compare=False)
    """The smallest input found that shows it."""

    def __str__(self) -> str:
        example = "" if self.x is None else f"\n{source(self.x)}"
        return f"{'fault' if self.fault else 'note'}: {self.message}{example}".replace("\n", "\n    ")


@dataclass
class Report:
    scheme: str
    findings: list[Finding] = field(default_factory=list)
    ran: list[str] = field(default_factory=list)
    """The backends that ran."""
    compiled: list[Target] = field(default_factory=list)
    untried: dict[str, str] = field(default_factory=dict)
    """The reason, by what could not be tried here."""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault]


def number(value: float) -> str:
    return {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}.get(str(value)) or f"{value:.4g}"


def source(x: torch.Tensor) -> str:
    """Python that makes `x`, unless that would be long."""
    dtype = "" if x.dtype == torch.float32 else f", dtype={x.dtype}"
    if x.numel() <= MOST_SHOWN:
        return f"x = torch.tensor({_literal(x)}{dtype})"
    first = x.flatten()[0]
    usual = first if (x == first).sum() > (x == 0).sum() else torch.zeros_like(first)
    places = ((x != usual) | (x.signbit() != usual.signbit())).nonzero().tolist()
    if len(places) > MOST_SHOWN:
        return f"x is {list(x.shape)} values of {x.dtype}; qgen.verify.verify returns it"
    others = "".join(f"; x{place} = {_literal(x[tuple(place)])}" for place in places)
    return f"x = torch.full({list(x.shape)}, {_literal(usual)}{dtype}){others}"


def _literal(x: torch.Tensor) -> str:
    if x.dim():
        return f"[{', '.join(map(_literal, x))}]"
    return str(np.float32(x.item())).replace("inf", "torch.inf").replace("nan", "torch.nan")
