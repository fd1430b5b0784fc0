"""The cases of fused ops and caches: how to call each, what it must move, and how to check it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import qgen
from qgen import kv
from qgen.bench import serving_peers
from qgen.bench.cases import BLOCK_SIZE, CHUNKS, HEADS, LATENT, ROTARY, Case, normal
from qgen.runtime.core.tensor import QuantizedTensor

Call = Callable[..., Any]


@dataclass(frozen=True)
class Setup:
    make: Callable[[], Any]
    """A fresh set of inputs."""
    call: Call
    """Takes a set of inputs and a backend."""
    values: Callable[[Any, Any], list[Tensor]]
    """What a call left, in fp32, from its inputs and its result."""
    read_bytes: int
    moved_bytes: int
    peers: dict[str, Call] = field(default_factory=dict)
    """Each takes a set of inputs, and leaves what `call` leaves."""


def _fused(case: Case, device: torch.device) -> Setup:
    producer, (rows, width), given = qgen.producer(case.op), case.shape, case.given_on(device)
    wide, adds = width * (1 + producer.gated), "residual" in producer.names
    vectors: dict[str, Any] = {
        name: normal(device, width) for name in ("weight", "bias") if name in producer.names
    }

    def make() -> dict[str, Tensor]:
        return {"x": normal(device, rows, wide)} | ({"residual": normal(device, rows, width)} if adds else {})

    def call(inputs: dict[str, Any], backend: str) -> QuantizedTensor:
        return qgen.fused_quantize(
            producer=producer, scheme=case.scheme, backend=backend, **inputs, **vectors, **given
        )

    def wrapped(peer: Call, inputs: dict[str, Tensor]) -> QuantizedTensor:
        return QuantizedTensor(case.scheme, case.shape, **peer(**inputs, **vectors, **given))

    read = 2 * rows * (wide + adds * width)
    written = qgen.empty(case.scheme, case.shape, device="meta").nbytes + 2 * adds * rows * width
    peers: dict[str, Call] = {
        n: functools.partial(wrapped, peer) for n, peer in serving_peers.fused(case.op, case.label).items()
    }
    return Setup(make, call, lambda _, q: [qgen.dequantize(q)], read, read + written, peers)


def _caches(case: Case, device: torch.device, token: tuple[int, ...], count: int) -> list[QuantizedTensor]:
    shape = (-(-case.shape[0] // BLOCK_SIZE), BLOCK_SIZE, *token)
    return [kv.allocate(case.scheme, shape, device=device, **case.given) for _ in range(count)]  # type: ignore[arg-type]


def _unpacking(op: Call) -> Call:
    return lambda inputs, backend: op(*inputs, backend=backend)


def _token_bytes(cache: QuantizedTensor) -> int:
    return sum(part[0, 0].nbytes for part in cache.parts.values() if part.ndim > 1)


def _store(case: Case, device: torch.device) -> Setup:
    """Tokens go to slots in random order."""
    tokens, token = case.shape[0], (HEADS, case.shape[1] // HEADS)
    slots = torch.randperm(tokens, device=device)

    def make() -> tuple[Any, ...]:
        key, value = (normal(device, tokens, *token) for _ in "kv")
        return key, value, *_caches(case, device, token, 2), slots

    def values(inputs: tuple[Any, ...], _: None) -> list[Tensor]:
        return [qgen.dequantize(cache) for cache in inputs[2:4]]

    read = 2 * 2 * tokens * case.shape[1]
    moved = read + tokens * (2 * _token_bytes(make()[2]) + 8)
    return Setup(make, _unpacking(kv.store), values, read, moved, serving_peers.store(case.label))


def _store_mla(case: Case, device: torch.device) -> Setup:
    tokens, raw = case.shape[0], case.scheme.variants[0].record is not None
    slots = torch.randperm(tokens, device=device)

    def make() -> tuple[Any, ...]:
        [cache] = _caches(case, device, (LATENT + ROTARY * (not raw),), 1)
        return normal(device, tokens, LATENT), normal(device, tokens, ROTARY), cache, slots

    def values(inputs: tuple[Any, ...], _: None) -> list[Tensor]:
        return [
            kv.gather_mla(inputs[2], torch.arange(inputs[2].shape[0], device=device)[None], backend="torch")
        ]

    read = 2 * tokens * (LATENT + ROTARY)
    moved = read + tokens * (_token_bytes(make()[2]) + 8)
    return Setup(make, _unpacking(kv.store_mla), values, read, moved, serving_peers.store_mla(case.label))


def _gather(case: Case, device: torch.device) -> Setup:
    """One sequence, whose blocks lie in random order."""
    tokens, stored = case.shape[0], _store(case, device)
    table = torch.randperm(-(-tokens // BLOCK_SIZE), device=device).int()[None]
    lengths = torch.full((1,), tokens, dtype=torch.int32, device=device)

    def make() -> tuple[Any, ...]:
        inputs = stored.make()
        kv.store(*inputs)
        return inputs[2:4]

    def call(caches: tuple[Any, Any], backend: str) -> tuple[Tensor, Tensor]:
        return kv.gather(*caches, table, lengths, dtype=torch.bfloat16, length=tokens, backend=backend)

    read = 2 * tokens * _token_bytes(make()[0])
    return Setup(make, call, lambda _, pair: [each.float() for each in pair], read, read + stored.read_bytes)


def _chunks(case: Case, device: torch.device) -> Setup:
    def make() -> list[QuantizedTensor]:
        values = normal(device, case.shape[0] // CHUNKS, case.shape[1])
        return [qgen.quantize(values, case.scheme, scale_layout=case.scale_layout) for _ in range(CHUNKS)]

    read = sum(chunk.nbytes for chunk in make())
    call = functools.partial(kv.dequantize_chunks, dtype=torch.bfloat16)
    return Setup(make, call, lambda _, out: [out.float()], read, read + 2 * case.shape[0] * case.shape[1])


def setup(case: Case, device: torch.device) -> Setup:
    ops = {"store": _store, "store_mla": _store_mla, "gather": _gather, "dequantize_chunks": _chunks}
    return ops.get(case.op, _fused)(case, device)
