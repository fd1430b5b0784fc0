"""The part of `qgen eval` that judges formats of the KV cache."""

import argparse
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qgen.cli.output import say, table
from qgen.compiler.named import schemes_from
from qgen.eval.quality import Quality, Trial
from qgen.runtime.core.scheme import Scheme


class Row(NamedTuple):
    weights: Scheme | None
    cache: Scheme
    bits_per_value: float
    quality: Quality


def caches_from(args: argparse.Namespace) -> list[Scheme]:
    if not args.kv:
        return []
    if not args.text:
        raise ValueError("--kv needs --text")
    from qgen.plugins.transformers.cache import checked

    return [checked(scheme) for scheme in schemes_from(args.kv)]


def rows_of(qualities: Mapping[Trial, Quality], bits: Mapping[Scheme, float]) -> list[Row]:
    """Each cache alone, and then with each scheme for the weights."""
    return [Row(each.weights, each.kv, bits[each.kv], own) for each, own in qualities.items() if each.kv]


def cells(quality: Quality) -> list[str]:
    return [f"{quality.perplexity:.3f}", f"{quality.kl_divergence:.4f}"]


def show(rows: Sequence[Row]) -> None:
    figures = ["cache bits/value", "perplexity", "KL"]
    lines = (
        [cache.name, weights.name if weights else "as stored", f"{bits:.3f}", *cells(quality)]
        for weights, cache, bits, quality in rows
    )
    say("")
    table(["KV cache", "weights", *figures], lines, numeric=set(figures))
