"""The peers' quantizers, where they are installed. Each returns its tensors under qgen's names for them."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Parts = dict[str, Tensor]
Peer = Callable[..., Parts]
"""Takes the input, and the case's given tensors by name."""

FP8 = torch.float8_e4m3fn


def optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        return None


@functools.cache
def vllm() -> Any:
    """vLLM's compiled ops."""
    if not hasattr(torch.ops._C, "static_scaled_fp8_quant"):
        optional("vllm._custom_ops")
    return torch.ops._C if hasattr(torch.ops._C, "static_scaled_fp8_quant") else None


@functools.cache
def sglang(module: str) -> Any:
    return optional(f"sglang.srt.layers.quantization.{module}")


def sglang_experts() -> Any:
    return getattr(optional("sglang.srt.layers.moe.fused_moe_triton.fused_moe"), "fused_experts_impl", None)


def installed(case: str) -> dict[str, Peer]:
    """The peers of a case, by library."""
    libraries = {"vLLM": _vllm(), "sglang": _sglang(), "torch.compile": _compiled(), "torchao": _torchao()}
    return {library: cases[case] for library, cases in libraries.items() if case in cases}


def _vllm() -> dict[str, Peer]:
    ops = vllm()

    def outputs(x: Tensor, dtype: torch.dtype, *scales: int) -> Parts:
        codes = torch.empty(x.shape, dtype=dtype, device=x.device)
        return {"codes": codes, "scale": torch.empty(scales, dtype=torch.float32, device=x.device)}

    def group(x: Tensor) -> Parts:
        q = outputs(x, FP8, x.shape[0], x.shape[1] // 128)
        ops.per_token_group_fp8_quant(
            x, q["codes"], q["scale"], 128, 1e-10, -448.0, 448.0, False, False, False
        )
        return q

    def token(x: Tensor) -> Parts:
        q = outputs(x, FP8, x.shape[0], 1)
        ops.dynamic_per_token_scaled_fp8_quant(q["codes"], x, q["scale"], None)
        return q

    def static(x: Tensor, scale: Tensor) -> Parts:
        codes = torch.empty(x.shape, dtype=FP8, device=x.device)
        ops.static_scaled_fp8_quant(codes, x, scale)
        return {"codes": codes, "scale": scale}

    def tensor(x: Tensor) -> Parts:
        q = outputs(x, FP8, 1)
        ops.dynamic_scaled_fp8_quant(q["codes"], x, q["scale"])
        return q

    def int8(x: Tensor, asymmetric: bool = False) -> Parts:
        q = outputs(x, torch.int8, x.shape[0], 1)
        if asymmetric:
            q["zero_point"] = torch.empty_like(q["scale"], dtype=torch.int32)
        ops.dynamic_scaled_int8_quant(q["codes"], x, q["scale"], q.get("zero_point"))
        return q

    found: dict[str, Peer] = {
        "fp8_group128": group,
        "fp8_token": token,
        "fp8_tensor, static": static,
        "fp8_tensor": tensor,
        "int8_token": int8,
        "int8_token_asym": functools.partial(int8, asymmetric=True),
    }
    return found if ops else {}


def _parts(pair: tuple[Tensor, Tensor]) -> Parts:
    return {"codes": pair[0], "scale": pair[1]}


def _sglang() -> dict[str, Peer]:
    fp8, int8 = sglang("fp8_kernel"), sglang("int8_kernel")
    found: dict[str, Peer] = {
        "fp8_group128": lambda x: _parts(fp8.per_token_group_quant_fp8(x, 128)),
        "fp8_token": lambda x: _parts(fp8.per_token_group_quant_fp8(x, x.shape[1])),
        "fp8_tensor, static": lambda x, scale: _parts(fp8.static_quant_fp8(x, scale)),
        "int8_token": lambda x: _parts(int8.per_token_quant_int8(x)),
    }
    return found if fp8 and int8 else {}


def compiling(function: Peer) -> Peer:
    """Compiled for the one shape that it is first called with, which is when it is fastest."""

    @functools.cache
    def compiled() -> Peer:
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)

    return lambda x, **given: compiled()(x, **given)


def _compiled() -> dict[str, Peer]:
    return {case: compiling(function) for case, function in plain().items()}


def plain() -> dict[str, Peer]:
    """The quantizers in PyTorch, for torch.compile."""

    def fp8(x: Tensor, scale: Tensor) -> Parts:
        return {"codes": (x.float() / scale).clamp(-448, 448).to(FP8), "scale": scale}

    def amax(x: Tensor, *dims: int) -> Tensor:
        return x.float().abs().amax(dims, keepdim=True).clamp(min=1e-10)

    def group(x: Tensor) -> Parts:
        groups = x.unflatten(1, (-1, 128))
        q = fp8(groups, amax(groups, 2) / 448)
        return {"codes": q["codes"].flatten(1), "scale": q["scale"].flatten(1)}

    def int8(x: Tensor) -> Parts:
        scale = amax(x, 1) / 127
        return {"codes": (x.float() / scale).round().clamp(-128, 127).to(torch.int8), "scale": scale}

    def int8_asym(x: Tensor) -> Parts:
        low, high = x.float().amin(1, keepdim=True).clamp(max=0), x.float().amax(1, keepdim=True).clamp(min=0)
        scale = (high - low).clamp(min=1e-10) / 255
        zero_point = (-128 - low / scale).round()
        codes = ((x.float() / scale).round() + zero_point).clamp(-128, 127).to(torch.int8)
        return {"codes": codes, "scale": scale, "zero_point": zero_point.int()}

    return {
        "fp8_group128": group,
        "fp8_token": lambda x: fp8(x, amax(x, 1) / 448),
        "fp8_tensor, static": fp8,
        "fp8_tensor": lambda x: fp8(x, amax(x, 0, 1) / 448),
        "int8_token": int8,
        "int8_token_asym": int8_asym,
    }


def _torchao() -> dict[str, Peer]:
    mx: Any = optional("torchao.prototype.mx_formats.mx_tensor")
    nv: Any = optional("torchao.prototype.mx_formats.nvfp4_tensor")

    def microscaled(x: Tensor, dtype: torch.dtype) -> Parts:
        scale, codes = mx.to_mx(x, dtype, 32)
        return {"codes": codes, "scale": scale}

    def nvfp4(x: Tensor, global_scale: Tensor) -> Parts:
        scale, codes = nv.nvfp4_quantize(x, 16, global_scale.squeeze())
        return {"codes": codes, "scale": scale, "global_scale": global_scale}

    found: dict[str, Peer] = {
        "mxfp8": lambda x: microscaled(x, FP8),
        "mxfp4": lambda x: microscaled(x, torch.float4_e2m1fn_x2),
        "nvfp4, global scale given": nvfp4,
    }
    return {case: compiling(function) for case, function in found.items()} if mx and nv else {}
