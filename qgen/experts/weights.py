"""From experts' weights as checkpoints hold them to what kernels take. No function changes its arguments."""

import torch
from torch import Tensor

from qgen.fnuz import to_fnuz
from qgen.runtime.core.slicing import take_rows
from qgen.runtime.core.storage import check_tensor
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.convert import requantize


def merge_gate_up(codes: Tensor, scale: Tensor) -> QuantizedTensor:
    """FP8 experts with one scale each, the larger of gate's and up's. Codes are requantized through fp16.

    Args:
        codes: [experts, 2I, H].
        scale: [experts, 2].
    """
    _check(codes, "codes", 3)
    _check(scale, "scale", 2)
    experts, rows, columns = codes.shape
    if rows % 2 or scale.shape != (experts, 2):
        found = f"{list(codes.shape)} and {list(scale.shape)}"
        raise ValueError(f"codes must be [experts, 2I, H] and scale [experts, 2]; not {found}")
    halves, scale = codes.reshape(experts, 2, rows // 2, columns), scale.float().contiguous()
    old = QuantizedTensor("fp8_expert", halves.shape, codes=halves, scale=scale)
    largest = scale.amax(1)
    new = QuantizedTensor(
        "fp8_expert", halves.shape, codes=halves.new_empty(halves.shape), scale=scale.clone()
    )
    requantize(old, "fp8_expert", dtype=torch.float16, out=new, scale=largest[:, None].expand(-1, 2))
    return QuantizedTensor("fp8_expert", codes.shape, codes=new.codes.view(codes.shape), scale=largest)


def collapse_input_scales(scale: Tensor) -> Tensor:
    """The largest of static input scales of [experts], or [experts, 2] for gate and up, as fp32 [1]."""
    check_tensor(scale, "scale")
    if not scale.numel() or scale.shape[1:] not in ((), (1,), (2,)):
        raise ValueError(
            f"static input scales must be per tensor, as [experts] or [experts, 2]; not {list(scale.shape)}"
        )
    return scale.float().max().view(1)


def for_fnuz(
    weights: QuantizedTensor, input_scale: Tensor | None = None
) -> tuple[QuantizedTensor, Tensor | None]:
    """e4m3fn weights and their static input scale, for a GPU whose FP8 is e4m3fnuz."""
    converted = to_fnuz(weights)
    return converted, input_scale if input_scale is None or converted is weights else input_scale * 2


def fold_int4_scales(tensor_scale: Tensor, row_scale: Tensor) -> Tensor:
    """Two levels of scale as one for each row, rounded as sglang rounds them.

    Args:
        tensor_scale: [experts], or [experts, 2] for gate and up.
        row_scale: [experts, rows].
    """
    check_tensor(tensor_scale, "tensor_scale")
    _check(row_scale, "row_scale", 2)
    experts, rows = row_scale.shape
    if tensor_scale.shape != (experts,) and (tensor_scale.shape != (experts, 2) or rows % 2):
        raise ValueError(
            f"tensor_scale must be [experts], or [experts, 2] for gate and up, where row_scale is "
            f"{list(row_scale.shape)}; not {list(tensor_scale.shape)}"
        )
    own = (
        tensor_scale.float().unsqueeze(-1) if tensor_scale.ndim == 2 else tensor_scale.float()[:, None, None]
    )
    largest, parts = own.amax(1, keepdim=True), row_scale.float().unflatten(1, (own.shape[1], -1))
    return (torch.where(own == largest, parts, parts * (own / largest)) * largest).flatten(1)


def from_int4_words(words: Tensor, tensor_scale: Tensor, row_scale: Tensor) -> QuantizedTensor:
    """`int4_row` from sglang's words of [experts, rows, K / 8], which have the even elements first."""
    _check(words, "words", 3)
    if words.dtype not in (torch.uint32, torch.int32):
        raise TypeError(f"words must be uint32 or int32, not {words.dtype}")
    scale, shape = fold_int4_scales(tensor_scale, row_scale), (*words.shape[:2], 8 * words.shape[2])
    pairs = words.contiguous().view(torch.uint8).unflatten(2, (-1, 2, 2))
    even, odd = pairs[..., 0, :], pairs[..., 1, :]
    codes = torch.stack([even & 0xF | odd << 4, even >> 4 | odd & 0xF0], -1)
    return QuantizedTensor("int4_row", shape, codes=codes.flatten(2), scale=scale)


def shuffle_tiles(x: Tensor) -> Tensor:
    """Each matrix as a grid of tiles of 16 rows by 16 bytes, as aiter's kernels read it. The shape stays."""
    check_tensor(x, "x")
    if x.ndim < 2 or x.shape[-2] % 16 or x.shape[-1] % 32:
        raise ValueError(f"x must be [..., N, K] with N a multiple of 16 and K of 32, not {list(x.shape)}")
    raw = x.contiguous().view(torch.uint8)
    tiles = raw.unflatten(-1, (-1, 16)).unflatten(-3, (-1, 16)).transpose(-3, -2)
    return tiles.reshape(raw.shape).view(x.dtype)


def shuffle_nvfp4(weights: QuantizedTensor, gated: bool) -> QuantizedTensor:
    """The row order and scale layout of TensorRT-LLM's expert kernels. The result has its rows so permuted.

    Args:
        gated: it is w13, whose up and gate rows first take turns.
    """
    if not isinstance(weights, QuantizedTensor):
        raise TypeError(f"weights must be a QuantizedTensor, not {type(weights).__name__}")
    if len(weights.shape) < 2 or weights.shape[-2] % 128:
        raise ValueError(f"weights must have a multiple of 128 rows, not shape {list(weights.shape)}")
    order = torch.arange(weights.shape[-2], device=weights.device)
    if gated:
        order = order.view(2, -1).flip(0).T
    return take_rows(weights, order.reshape(-1, 8, 4).mT.flatten()).with_layout("swizzled_128x4")


def _check(value: Tensor, argument: str, rank: int) -> None:
    check_tensor(value, argument)
    if value.ndim != rank:
        raise ValueError(f"{argument} must be {rank}-D, not of shape {list(value.shape)}")
