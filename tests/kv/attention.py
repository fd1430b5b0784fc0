"""Random paged caches whose unused slots are NaN, and attention over them in float64."""

import math
from dataclasses import dataclass

import torch

import qgen
from tests.matmul.formats import scheme_of
from tests.support import DEVICE, normal

STATIC = {"fp8_tensor": {"scale": 0.02}, "fp8_e5m2_tensor": {"scale": 0.5}, "nvfp4": {"global_scale": 0.004}}


def poisoned(name, shape, head_major=False):
    if isinstance(name, torch.dtype):
        cache = torch.full(shape, torch.nan, dtype=name, device=DEVICE)
        return cache.transpose(1, 2).contiguous().transpose(1, 2) if head_major else cache
    static = {"scale": 0.01 * torch.arange(1, shape[2] + 1)} if name == "fp8_head" else STATIC.get(name, {})
    cache = qgen.kv.allocate(scheme_of(name), shape, head_major=head_major, device=DEVICE, **static)
    for part in cache.parts.values():
        if part.ndim > 1:
            part.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[part.itemsize]).fill_(-1)
    return cache


@dataclass
class Pages:
    """Shuffled. Of each sequence only the tokens from `firsts` are stored."""

    lengths: list
    size: int = 16
    firsts: list | None = None

    def __post_init__(self):
        each = -(-max(self.lengths) // self.size) + 1
        order = torch.randperm(len(self.lengths) * each, generator=torch.Generator().manual_seed(0))
        self.table, self.blocks = order.view(-1, each).int().to(DEVICE), len(order)
        firsts = self.firsts or [0] * len(self.lengths)
        tokens = [
            torch.arange(first, n, device=DEVICE) for first, n in zip(firsts, self.lengths, strict=True)
        ]
        self.slots = torch.cat(
            [
                row[t // self.size] * self.size + t % self.size
                for row, t in zip(self.table, tokens, strict=True)
            ]
        )
        self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32, device=DEVICE)

    def caches(self, key, value, heads, widths, head_major=False):
        pair = [
            poisoned(name, (self.blocks, self.size, heads, width), head_major)
            for name, width in zip((key, value), widths, strict=True)
        ]
        sizes = (normal(len(self.slots), heads, 1, seed=5).float() / 3).exp()
        qgen.kv.store(
            *(normal(len(self.slots), heads, w, seed=i + 1) * sizes for i, w in enumerate(widths)),
            *pair,
            self.slots,
            backend="torch",
        )
        return pair


def starts_of(counts):
    return torch.tensor([0, *counts], device=DEVICE).cumsum(0).int()


def dense(query, keys, values, lengths, counts, scale=None, window=None, softcap=None, sinks=None):
    """The results and the log-sum-exps. Keys and values are [sequences, length, heads, size]."""
    results, log_sums, repeats = [], [], query.shape[1] // keys.shape[2]
    for q, k, v, n in zip(query[: sum(counts)].double().split(counts), keys, values, lengths, strict=True):
        k, v = (x[:n].double().repeat_interleave(repeats, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
        scores = scores if softcap is None else softcap * (scores / softcap).tanh()
        age = torch.arange(n - len(q), n, device=DEVICE)[:, None] - torch.arange(n, device=DEVICE)
        scores = scores.masked_fill((age < 0) | (age >= (window or math.inf)), -math.inf)
        sink = torch.full((q.shape[1],), -math.inf, device=DEVICE) if sinks is None else sinks
        scores = torch.cat([scores, sink.double()[:, None, None].expand(-1, len(q), 1)], 2)
        results.append(
            torch.einsum("hqk,khd->qhd", scores.softmax(2).nan_to_num(0)[..., :n], v.nan_to_num(0, 0, 0))
        )
        log_sums.append(scores.logsumexp(2).T)
    return torch.cat(results), torch.cat(log_sums)


def assert_attention(found, query, keys, values, lengths, counts, **options):
    """Within 1.5x the error of rounding the cache, the weights and the result to the query's dtype."""
    expected, log_sums = dense(query, keys, values, lengths, counts, **options)
    rounded = dense(query, keys.to(query.dtype), values.to(query.dtype), lengths, counts, **options)[0].to(
        query.dtype
    )
    own = (rounded - expected).norm().hypot(0.2 * torch.finfo(query.dtype).eps * expected.norm())
    result, sums = found
    assert (result[: len(expected)] - expected).norm() <= 1.5 * own + 2e-6 * expected.norm()
    assert not result[len(expected) :].any()
    torch.testing.assert_close(
        sums[: len(expected)].double(), log_sums, rtol=0, atol=max(4 * torch.finfo(query.dtype).eps, 1e-4)
    )
