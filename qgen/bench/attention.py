"""Attention over paged caches of several formats, beside FlashInfer and PyTorch's own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import qgen
from qgen.bench import peers, timing
from qgen.bench.limit import limit
from qgen.bench.matmuls import OWN_TABLE
from qgen.bench.measure import Result, check_errors, relative_error
from qgen.runtime.core.operand import Matrix

HEADS, KV_HEADS, WIDTH, PAGE = 32, 8, 128, 16
MLA_HEADS, LATENT, ROTARY, MLA_PAGE = 16, 512, 64, 64
DECODES, PREFILL = ((1, 32768), (16, 8192), (128, 2048)), (1, 8192)
SCHEMES = "bf16", "fp8_tensor", "fp8_token", "int8_token", "nvfp4", "mxfp4", "int4_group128_asym", "own_table"
TOLERANCE, PEER_TOLERANCE = 0.004, 0.06
"""XQA rounds the query and the weights to FP8."""
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn

Caches = tuple[Any, ...]
Run = Callable[[Caches], Tensor]


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    shape: tuple[int, int]
    """Sequences, and the tokens of each."""


def cases() -> list[Case]:
    return [
        *(Case("decode", name, shape) for name in SCHEMES for shape in DECODES),
        *(Case("MLA decode", "fp8_ds_mla", shape) for shape in DECODES),
        *(Case("prefill", name, PREFILL) for name in ("bf16", "fp8_tensor", "fp8_token", "nvfp4")),
    ]


def _cache(name: str, shape: tuple[int, ...], device: torch.device) -> Matrix:
    if name == "bf16":
        return torch.empty(shape, dtype=BF16, device=device)
    scheme = qgen.parse_spec(OWN_TABLE)[name] if name == "own_table" else name
    return qgen.kv.allocate(scheme, shape, device=device)


def _filled(case: Case, name: str, device: torch.device) -> Caches:
    slots = torch.arange(tokens := case.shape[0] * case.shape[1], device=device)
    random = functools.partial(torch.randn, tokens, dtype=BF16, device=device)
    if case.op == "MLA decode":
        cache = _cache(name, (tokens // MLA_PAGE, MLA_PAGE, LATENT), device)
        qgen.kv.store_mla(random(LATENT), random(ROTARY), cache, slots)
        return (cache,)
    keys, values = (_cache(name, (tokens // PAGE, PAGE, KV_HEADS, WIDTH), device) for _ in "kv")
    qgen.kv.store(random(KV_HEADS, WIDTH), random(KV_HEADS, WIDTH), keys, values, slots)
    return keys, values


def _sets(case: Case, name: str, device: torch.device) -> list[Caches]:
    """Enough that they come from memory."""
    first = _filled(case, name, device)
    return [first, *(_filled(case, name, device) for _ in range(timing.set_count(_size(first)) - 1))]


def _size(caches: Caches) -> int:
    return sum(cache.nbytes for cache in caches)


def _error(found: Tensor, query: Tensor, caches: Caches, table: Tensor, scale: float) -> float:
    """Of one token, the first sequence's last, against float64."""
    if len(caches) == 1:
        keys = qgen.kv.gather_mla(caches[0], table[:1], dtype=torch.float32)[:, :, None]
        values = keys[..., :LATENT]
    else:
        keys, values = qgen.kv.gather(caches[0], caches[1], table[:1], dtype=torch.float32)
    token = len(query) // len(table) - 1
    own = query[token].double().unflatten(0, (keys.shape[2], -1))
    weights = (torch.einsum("hgd,khd->hgk", own, keys[0].double()) * scale).softmax(2)
    expected = torch.einsum("hgk,khd->hgd", weights, values[0].double()).flatten(0, 1)
    return relative_error(found[token], expected)


def _flashinfer(query: Tensor, table: Tensor, lengths: Tensor, name: str) -> dict[str, tuple[str, Run]]:
    """Each with the scheme of its caches. Its planning is not timed."""
    if (flashinfer := peers.optional("flashinfer")) is None:
        return {}
    workspace, counters = torch.zeros(2, 2**28, dtype=torch.uint8, device=query.device)
    starts = torch.arange(len(table) + 1, dtype=torch.int32, device=query.device) * table.shape[1]

    def planned(dtype: torch.dtype) -> Any:
        decoder = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        pages = starts, table.flatten(), torch.full_like(lengths, PAGE)
        decoder.plan(*pages, HEADS, KV_HEADS, WIDTH, PAGE, q_data_type=BF16, kv_data_type=dtype)
        return decoder

    def xqa(caches: Caches) -> Any:
        own = counters, table, lengths, table.shape[1] * PAGE, WIDTH**-0.5
        return flashinfer.decode.xqa_batch_decode_with_kv_cache(query, tuple(c.codes for c in caches), *own)

    if "fp8" not in name and name != "int8_token":
        return {"FlashInfer bf16": ("bf16", functools.partial(planned(BF16).run, query))}
    default = planned(FP8)
    return {
        "FlashInfer FP8": ("fp8_tensor", lambda caches: default.run(query, tuple(c.codes for c in caches))),
        "XQA FP8": ("fp8_tensor", xqa),
    }


def _causal(query: Tensor, caches: Caches) -> Tensor:
    q, k, v = (x.flatten(0, -3).transpose(0, 1)[None] for x in (query, *caches))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def measure(case: Case, device: torch.device, with_peers: bool = True) -> Result:
    (sequences, tokens), is_mla, is_prefill = case.shape, case.op == "MLA decode", case.op == "prefill"
    heads, width, page = (MLA_HEADS, LATENT + ROTARY, MLA_PAGE) if is_mla else (HEADS, WIDTH, PAGE)
    table = torch.randperm(sequences * tokens // page, dtype=torch.int32, device=device).view(sequences, -1)
    lengths, scale = table.new_full((sequences,), tokens), width**-0.5
    query = torch.randn(tokens if is_prefill else sequences, heads, width, dtype=BF16, device=device)
    options = {"scale": scale, "query_starts": table.new_tensor([0, tokens]) if is_prefill else None}
    attend: Any = qgen.kv.attend_mla if is_mla else qgen.kv.attend
    runs: dict[str, tuple[str, Run]] = {
        "qgen": (case.label, lambda caches: attend(query, *caches, table, lengths, **options))
    }
    if with_peers and not is_mla:
        unpaged = {"PyTorch bf16": ("bf16", functools.partial(_causal, query))}
        runs |= unpaged if is_prefill else _flashinfer(query, table, lengths, case.label)
    sets = {name: _sets(case, name, device) for name in {name for name, _ in runs.values()}}
    moved, times, errors = _size(sets[case.label][0]), {}, {}
    for name, (scheme, run) in runs.items():
        errors[name] = _error(run(first := sets[scheme][0]), query, first, table, scale)
        check_errors(f"{case.op}, {case.label}", errors, PEER_TOLERANCE, qgen=TOLERANCE)
        times[name] = timing.rested_time(run, sets[scheme], moved * (100 if is_prefill else 1))
    least = None if is_prefill else limit(moved, device)
    return Result(case.label, case.op, case.shape, moved, least, times, errors, "qgen")
