"""The peers' fused ops and cache writers, where they are installed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qgen.bench import peers
from qgen.bench.peers import FP8, Parts, Peer

EPS = 1e-6


def fused(producer: str, scheme: str) -> dict[str, Peer]:
    found = {"vLLM": _vllm().get((producer, scheme))}
    if producer in ("rms_norm", "silu_mul") and (quantize := peers.plain().get(scheme)):

        def whole(x: Tensor, weight: Tensor | None = None, **given: Tensor) -> Parts:
            return quantize(_silu_mul(x) if weight is None else _rms_norm(x, weight), **given)

        found["torch.compile"] = peers.compiling(whole)
    return {library: peer for library, peer in found.items() if peer}


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype) * weight


def _silu_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _vllm() -> dict[tuple[str, str], Peer]:
    ops = peers.vllm()

    def outputs(x: Tensor, width: int, scales: int) -> Parts:
        codes = x.new_empty((len(x), width), dtype=FP8)
        return {"codes": codes, "scale": x.new_empty((len(x), scales), dtype=torch.float32)}

    def norm_token(x: Tensor, weight: Tensor) -> Parts:
        q = outputs(x, x.shape[1], 1)
        ops.rms_norm_dynamic_per_token_quant(q["codes"], x, weight, q["scale"], EPS, None, None)
        return q

    def norm_group(x: Tensor, weight: Tensor) -> Parts:
        q = outputs(x, x.shape[1], x.shape[1] // 128)
        ops.rms_norm_per_block_quant(q["codes"], x, weight, q["scale"], EPS, None, None, 128, False)
        return q

    def norm_static(x: Tensor, weight: Tensor, scale: Tensor) -> Parts:
        codes = torch.empty_like(x, dtype=FP8)
        ops.rms_norm_static_fp8_quant(codes, x, weight, scale, EPS)
        return {"codes": codes, "scale": scale}

    def silu_group(x: Tensor) -> Parts:
        q = outputs(x, x.shape[1] // 2, x.shape[1] // 256)
        ops.silu_and_mul_per_block_quant(q["codes"], x, q["scale"], 128, None, False)
        return q

    def silu_static(x: Tensor, scale: Tensor) -> Parts:
        codes = x.new_empty((len(x), x.shape[1] // 2), dtype=FP8)
        ops.silu_and_mul_quant(codes, x, scale)
        return {"codes": codes, "scale": scale}

    found: dict[tuple[str, str], Peer] = {
        ("rms_norm", "fp8_token"): norm_token,
        ("rms_norm", "fp8_group128"): norm_group,
        ("rms_norm", "fp8_tensor, static"): norm_static,
        ("silu_mul", "fp8_group128"): silu_group,
        ("silu_mul", "fp8_tensor, static"): silu_static,
    }
    return found if ops else {}


def store(scheme: str) -> dict[str, Callable[..., None]]:
    def flash(inputs: tuple[Any, ...]) -> None:
        key, value, keys, values, slots = inputs
        caches = keys.codes.view(torch.uint8), values.codes.view(torch.uint8)
        torch.ops._C_cache_ops.reshape_and_cache_flash(
            key, value, *caches, slots, "fp8", keys.scale, values.scale
        )

    return {"vLLM": flash} if peers.vllm() and scheme == "fp8_tensor, static" else {}


def store_mla(scheme: str) -> dict[str, Callable[..., None]]:
    if not peers.vllm() or scheme != "fp8_ds_mla":
        return {}
    unused = torch.ones(1, device="cuda")

    def entries(inputs: tuple[Any, ...]) -> None:
        kv_c, k_pe, cache, slots = inputs
        torch.ops._C_cache_ops.concat_and_cache_mla(kv_c, k_pe, cache.codes, slots, "fp8_ds_mla", unused)

    return {"vLLM": entries}
