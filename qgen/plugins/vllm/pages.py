"""A scheme's keys and values within vLLM's pages, which have so many bytes for each head of a token."""

import torch
from torch import Tensor

from qgen.runtime.core.shapes import round_up
from qgen.runtime.core.tensor import QuantizedTensor, assemble

VECTOR = 16
"""Attention's fast kernel needs codes at multiples of so many bytes."""


def _places(forms: list[QuantizedTensor]) -> tuple[dict[tuple[int, str], slice], int]:
    """The codes come first. Then wider fields precede narrower ones, which aligns them all."""
    parts = [(side, *each) for side, q in enumerate(forms) for each in q.parts.items() if each[1].ndim == 4]
    places, end = {}, 0
    for side, name, part in sorted(parts, key=lambda each: (each[1] != "codes", -each[2].itemsize)):
        places[side, name] = slice(end, end := end + part.shape[3] * part.itemsize)
        end = round_up(end, VECTOR) if name == "codes" else end
    return places, round_up(end, VECTOR)


def entry_bytes(forms: list[QuantizedTensor]) -> int:
    """`forms` are caches of any size for the keys and the values."""
    return _places(forms)[1]


def caches_in(pages: Tensor, forms: list[QuantizedTensor]) -> list[QuantizedTensor]:
    """Views of [blocks, heads, tokens, bytes], with the static fields of `forms`."""
    places, tokens = _places(forms)[0], pages.view(torch.uint8).transpose(1, 2)

    def cache(side: int, q: QuantizedTensor) -> QuantizedTensor:
        parts = [
            tokens[..., places[side, name]].view(part.dtype) if part.ndim == 4 else part
            for name, part in q.parts.items()
        ]
        return assemble(q._key, q._names, parts, torch.Size((*tokens.shape[:3], q.shape[3])), "row_major")

    return [cache(side, q) for side, q in enumerate(forms)]
