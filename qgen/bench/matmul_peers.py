"""The peers' matmuls, where they are installed. Operands are put in each one's layout beforehand."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import qgen
from qgen.bench import peers
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.tensor import QuantizedTensor

Peer = tuple[Callable[[QuantizedTensor], Any], Callable[[Any], Tensor]]
"""What prepares the weights, and what multiplies by them."""

BF16 = torch.bfloat16
UINT4_LESS_8 = 4 << 8 | 8 << 17 | 1 << 50
"""vLLM's number for the type."""


def installed(pair: str, a: Matrix) -> dict[str, Peer]:
    found: dict[str, Peer | None] = {}
    if isinstance(a, Tensor):
        if pair == "bf16 x int4_group128":
            found = {
                "Marlin": _marlin(a),
                "bf16 torch.mm": (lambda b: qgen.dequantize(b, BF16), lambda w: a @ w.T),
            }
    elif pair == "fp8_group128 x fp8_block128":
        found = {"DeepGEMM": _deep_gemm(a), "sglang": _sglang(a)}
    elif pair in ("fp8_token x fp8_token", "int8_token x int8_token"):
        found = {"CUTLASS": _cutlass(a)}
        if "fp8" in pair:
            found["torch._scaled_mm"] = _as_is, functools.partial(_scaled_mm, a)
    return {name: peer for name, peer in found.items() if peer}


def quantizing(x: Tensor) -> dict[str, Peer]:
    """From bf16 activations to their product with block FP8 weights."""
    ops: Any = peers.vllm()
    library: Any = peers.optional("deep_gemm")

    def run(b: QuantizedTensor) -> Tensor:
        a = qgen.empty("fp8_group128", x.shape, scale_layout="tma_aligned", device=x.device)
        ops.per_token_group_fp8_quant(x, a.codes, a.scale, 128, 1e-10, -448.0, 448.0, False, True, True)
        library.fp8_gemm_nt((a.codes, a.scale), (b.codes, b.scale), out := _result(a, b))
        return out

    return {"vLLM and DeepGEMM": (_as_is, run)} if ops and library else {}


def _as_is(b: QuantizedTensor) -> QuantizedTensor:
    return b


def _result(a: QuantizedTensor, b: QuantizedTensor) -> Tensor:
    return torch.empty(a.shape[0], b.shape[0], dtype=BF16, device=a.device)


def _deep_gemm(a: QuantizedTensor) -> Peer | None:
    library: Any = peers.optional("deep_gemm")
    scale = a.with_layout("tma_aligned").scale

    def run(b: QuantizedTensor) -> Tensor:
        library.fp8_gemm_nt((a.codes, scale), (b.codes, b.scale), out := _result(a, b))
        return out

    return (_as_is, run) if library else None


def _sglang(a: QuantizedTensor) -> Peer | None:
    kernels = peers.sglang("fp8_kernel")

    def run(b: QuantizedTensor) -> Any:
        return kernels.w8a8_block_fp8_matmul(a.codes, b.codes, a.scale, b.scale, [128, 128], BF16)

    return (_as_is, run) if kernels else None


def _cutlass(a: QuantizedTensor) -> Peer | None:
    def run(b: QuantizedTensor) -> Tensor:
        peers.vllm().cutlass_scaled_mm(out := _result(a, b), a.codes, b.codes.T, a.scale, b.scale.T, None)
        return out

    return (_as_is, run) if peers.vllm() else None


def _scaled_mm(a: QuantizedTensor, b: QuantizedTensor) -> Tensor:
    return torch._scaled_mm(a.codes, b.codes.T, a.scale, b.scale.T, out_dtype=BF16)


def _marlin(a: Tensor) -> Peer | None:
    ops, locks = peers.vllm(), torch.zeros(1024, dtype=torch.int32, device=a.device)

    def prepare(b: QuantizedTensor) -> tuple[Tensor, Tensor]:
        # Its own repacking kernel comes as PTX, which an older driver cannot compile.
        n, k = b.shape
        nibbles = torch.stack([b.codes & 0xF, b.codes >> 4], -1) ^ 8
        fragments = nibbles.view(n // 64, 4, 2, 8, k // 16, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
        codes = (fragments[..., 0] | fragments[..., 1] << 4).reshape(k // 16, -1).view(torch.int32)
        return codes, b.scale.T.reshape(-1, 8, 8).mT.reshape(-1, n)

    def run(weights: tuple[Tensor, Tensor]) -> Any:
        (codes, scale), (m, k) = weights, a.shape
        sizes = m, scale.shape[1], k
        return ops.marlin_gemm(
            a, None, codes, None, scale, None, None, locks, UINT4_LESS_8, *sizes, False, True, False
        )

    return (prepare, run) if ops else None


def machete_weights(b: QuantizedTensor) -> tuple[Tensor, Tensor]:
    words = (b.codes ^ 0x88).view(torch.int32).T
    return peers.vllm().machete_prepack_B(words, BF16, UINT4_LESS_8, BF16), b.scale.T.contiguous()


def machete(a: Tensor, weights: tuple[Tensor, Tensor]) -> Any:
    return peers.vllm().machete_mm(a, weights[0], UINT4_LESS_8, None, weights[1], None, 128, None, None, None)


def humming_layer(values: Tensor, weights: dict[str, Any], inputs: dict[str, Any]) -> Any:
    library: Any = peers.optional("humming.layer")
    with values.device:
        layer = library.HummingLayer(*values.shape, dict(weights), dict(inputs), torch_dtype=BF16)
    layer.load_from_unquantized(values)
    layer.transform()
    return layer


def humming(x: Tensor, like: Any, quantizes: bool) -> Callable[[Any], Any]:
    """It takes a layer. The activations are quantized beforehand."""
    if not quantizes:
        return lambda layer: layer(x)
    library: Any = peers.optional("humming.forward")
    codes, scale = library.may_quant_input(like.humming_metas[""], inputs=x)
    return lambda layer: layer(codes, input_scale=scale)
