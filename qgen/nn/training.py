"""A linear layer that trains with quantized products."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qgen.runtime.core.operand import Matrix, parts_of
from qgen.runtime.core.scheme import Scheme, resolve
from qgen.runtime.core.tensor import assemble
from qgen.runtime.core.tracing import constant_when_traced
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.matmul import matmul
from qgen.runtime.ops.transposing import is_stochastic, quantize_with_transpose

Pair = tuple[Scheme | str | None, Scheme | str | None]
Keys = tuple[str | None, str | None]

ALIGNED_TOKENS = 16
"""The tokens are K of the weight's gradient, whose rows the fast matmuls want in whole vectors."""


class Recipe(NamedTuple):
    """The schemes of each product's operands. Each is quantized along the dimension that is summed."""

    output: Pair
    """The input, and the weight."""
    grad_input: Pair
    """The output's gradient, and the weight's transpose."""
    grad_weight: Pair
    """The transposes of the output's gradient and of the input."""


RECIPES = {
    "deepseek": Recipe(
        ("fp8_group128", "fp8_block128"), ("fp8_group128", "fp8_block128"), ("fp8_group128", "fp8_group128")
    ),
    "nvfp4": Recipe(
        ("nvfp4", "nvfp4_block16"),
        ("nvfp4_stochastic", "nvfp4_block16"),
        ("nvfp4_rht_stochastic", "nvfp4_rht"),
    ),
}


class TrainingLinear(nn.Linear):
    """`nn.Linear` with unquantized parameters, whose three products quantize their operands.

    Args:
        recipe: "deepseek" or "nvfp4".
        output: a pair of schemes in place of the recipe's, for the input and the weight. None is plain.
        grad_input: likewise for the output's gradient and the weight.
        grad_weight: likewise for the output's gradient and the input.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "deepseek",
        output: Pair | None = None,
        grad_input: Pair | None = None,
        grad_weight: Pair | None = None,
    ) -> None:
        if recipe not in RECIPES:
            raise ValueError(f"recipe must be one of {', '.join(RECIPES)}, not {recipe!r}")
        pairs = zip(Recipe._fields, (output, grad_input, grad_weight), RECIPES[recipe], strict=True)
        self.recipe = Recipe(*(_checked(name, usual if own is None else own) for name, own, usual in pairs))
        self._keys = tuple(tuple(resolve(s).key if s else None for s in pair) for pair in self.recipe)
        super().__init__(in_features, out_features, bias, device, dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **schemes: Any) -> "TrainingLinear":
        """It shares the layer's parameters, so an optimizer that has them goes on working."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", **schemes)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            input = input.to(torch.get_autocast_dtype(kind))
        tokens = math.prod(input.shape[:-1])
        rows = input.reshape(tokens, input.shape[-1])
        needs_transpose = torch.is_grad_enabled() and self.weight.requires_grad
        if needs_transpose and (short := -tokens % _token_multiple(*self._keys[2])):
            rows = nn.functional.pad(rows, (0, 0, 0, short))
        found = _Products.apply(rows, self.weight, self.bias, self._keys, needs_transpose)
        found = found if len(found) == tokens else found[:tokens]
        return found.reshape(*input.shape[:-1], self.out_features)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        pairs = (f"{name}={a} x {b}" for name, (a, b) in self.recipe._asdict().items())
        return ", ".join([super().extra_repr(), *pairs])


def _checked(name: str, pair: Pair) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of schemes, of which either may be None; not {pair!r}")
    first, second = (None if each is None else resolve(each) for each in pair)
    for scheme in filter(None, (first, second)):
        variant = scheme.variants[0]
        if len(variant.required) > is_stochastic(scheme.key) or variant.quantizer is None:
            raise ValueError(f"{name} cannot use {scheme}: {variant.cannot_quantize}")
    return first, second


@constant_when_traced
def _token_multiple(*schemes: str | None) -> int:
    """Zero rows complete a rotation's last run."""
    rotations = (resolve(each).variants[0].rotation for each in schemes if each)
    return max([ALIGNED_TOKENS, *(each.size for each in rotations if each)])


@constant_when_traced
def _layout(scheme: str) -> str:
    """In a square tile, the scales of a column of groups are neighbours."""
    variant = resolve(scheme).variants[0]
    return (
        "column_major" if any(f.level == variant.levels[0] for f in variant.separate_fields) else "row_major"
    )


def _seed(x: Tensor, scheme: str) -> dict[str, Any]:
    """From torch's generator, which activation checkpointing replays and a CUDA graph advances."""
    return {"seed": torch.randint(1 << 62, (), device=x.device)} if is_stochastic(scheme) else {}


def _cast(x: Tensor, scheme: str | None, dtype: torch.dtype) -> Matrix:
    if scheme is None:
        return x.to(dtype).contiguous()
    return quantize(x.contiguous(), scheme, scale_layout=_layout(scheme), **_seed(x, scheme))


def _both_ways(x: Tensor, schemes: Keys, dtype: torch.dtype) -> tuple[Matrix, Matrix]:
    first, second = schemes
    if first is None or second is None:
        return _cast(x, first, dtype), _cast(x.T, second, dtype)
    layouts: dict[str, Any] = {"scale_layout": _layout(first), "transposed_scale_layout": _layout(second)}
    return quantize_with_transpose(
        x.contiguous(), first, second, **layouts, transposed_given=_seed(x, second), **_seed(x, first)
    )


def _product(a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return nn.functional.linear(a, b, bias if bias is None else bias.to(dtype))
    return matmul(a, b, bias, dtype)


class _Products(torch.autograd.Function):
    """It keeps the input's quantized transpose. The weight is cast again, so a sharded one can be freed."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, keys: tuple[Keys, ...], keeps: bool
    ) -> Tensor:
        context.keys, context.form, kept = keys, None, []
        if keeps:
            rows, columns = _both_ways(x, (keys[0][0], keys[2][1]), x.dtype)
            kept = parts_of(columns)
            if not isinstance(columns, Tensor):
                context.form = columns._key, columns._names, columns.scale_layout
        else:
            rows = _cast(x, keys[0][0], x.dtype)
        context.save_for_backward(weight, *kept)
        return _product(rows, _cast(weight, keys[0][1], x.dtype), x.dtype, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), (_, for_input, for_weight) = context.saved_tensors, context.keys
        (to_input, to_weight, to_bias), dtype = context.needs_input_grad[:3], gradient.dtype
        of_input = of_weight = None
        if to_weight:
            rows, columns = _both_ways(gradient, (for_input[0], for_weight[0]), dtype)
            inputs = kept[0]
            if context.form:
                key, names, layout = context.form
                inputs = assemble(key, names, kept, torch.Size((weight.shape[1], len(gradient))), layout)
            of_weight = _product(columns, inputs, dtype)
        elif to_input:
            rows = _cast(gradient, for_input[0], dtype)
        if to_input:
            # The kernel that casts both ways is faster than a transposed copy.
            of_input = _product(rows, _both_ways(weight, (for_input[1], for_input[1]), dtype)[1], dtype)
        return of_input, of_weight, gradient.sum(0, dtype=torch.float32) if to_bias else None, None, None
