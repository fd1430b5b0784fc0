"""The part of `qgen eval` that judges formats of the KV cache."""

import argparse
import functools
from collections.abc import Sequence
from typing import NamedTuple

from qgen.cli.output import progress, say, table
from qgen.compiler.named import schemes_from
from qgen.eval.quality import Judge, Quality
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


def judged(
    judge: Judge, caches: Sequence[Scheme], schemes: Sequence[Scheme], activations: Scheme | None
) -> list[Row]:
    """Each cache alone, and then with each scheme for the weights."""
    rows, bits = [], {cache: judge.cache_bits(cache) for cache in caches}
    with progress((len(schemes) + 1) * len(caches) * len(judge.windows)) as advance:
        for weights in (None, *schemes):
            for cache in caches:
                step = functools.partial(advance, f"{cache} cache")
                rows.append(Row(weights, cache, bits[cache], judge.judge(weights, activations, step, cache)))
    return rows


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
