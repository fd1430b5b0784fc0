"""vLLM's linear layers, merged ones included."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.utils.torch_utils import direct_register_custom_op

from qgen.plugins.vllm.carrier import Piece
from qgen.plugins.vllm.weights import Method, form_of, joined
from qgen.runtime.core import slicing
from qgen.runtime.ops.convert import quantize
from qgen.runtime.ops.matmul import matmul

_METHODS: "weakref.WeakValueDictionary[int, LinearMethod]" = weakref.WeakValueDictionary()
"""By the address of their layer's handle."""


class _Copies(TorchDispatchMode):
    """Notes what a loader copies where."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.copy_.default:
            self.found.append(args[:2])
        return op(*args, **kwargs or {})


class LinearMethod(Method, LinearMethodBase):  # type: ignore[misc]
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
    ) -> None:
        self.shape = sum(output_partition_sizes), input_size_per_partition
        self.vllms_loader, self.runs = weight_loader, list[tuple[str, slice]]()
        self.attach(layer, params_dtype, {"weight": self.load})
        self.weight = layer.weight
        layer.register_buffer("qgen_handle", torch.zeros(4), persistent=False)
        _METHODS[layer.qgen_handle.data_ptr()] = self

    def load(self, param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
        """vLLM's own loader shards two meta tensors, which shows what is this rank's."""
        target = nn.Parameter(torch.empty(self.shape, device="meta"), False)
        vars(target).update(output_dim=0, input_dim=1)
        source = torch.empty(loaded_weight.shape, device="meta")
        shard = [] if loaded_shard_id is None else [loaded_shard_id]
        with _Copies() as copies:
            self.vllms_loader(target, source, *shard)
        for to, own in copies.found:
            row, column = divmod(int(own.storage_offset()), source.shape[-1])
            self.take(int(to.storage_offset()) // self.shape[1], loaded_weight, row, column, own.shape)

    def shapes(self) -> list[tuple[Hashable, tuple[int, int]]]:
        return [(0, self.shape)]

    def missing(self) -> str | None:
        rows = self.shape[0] - sum(piece.weight.shape[0] for piece in self.pieces.values())
        return f"{rows} of its {self.shape[0]} rows" if rows else None

    def join(self, pieces: dict[int, Piece]) -> None:
        """Neighbours share a matmul if they have one form, and meet between blocks."""
        runs: list[list[int]] = []
        for row in sorted(pieces):
            weight, first = pieces[row].weight, runs[-1][0] if runs else row
            unit = 1 if isinstance(weight, Tensor) else slicing.boundary(weight.variant, -2)
            if runs and form_of(pieces[first]) == form_of(pieces[row]) and (row - first) % unit == 0:
                runs[-1].append(row)
            else:
                runs.append([row])
        ends = itertools.pairwise([*(run[0] for run in runs), self.shape[0]])
        named = [(f"from_{start}", slice(start, end)) for start, end in ends]
        if self.runs and named != self.runs:
            raise ValueError("the new weights have other schemes")
        for (name, _), run in zip(named, runs, strict=True):
            self.held.put(name, joined([pieces[row] for row in run], 0))
        if len(runs) == 1 and isinstance(plain := self.held.matrix(named[0][0]), Tensor):
            self.weight.data = plain  # some models read it themselves
        self.runs = named

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.ops.vllm.qgen_linear(x, layer.qgen_handle, bias, self.shape[0])  # type: ignore[no-any-return]

    def multiply(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(weight := self.held.matrix(name), Tensor):
            return nn.functional.linear(x, weight, bias)
        scheme = self.held._slots[name].activations
        rows = x if scheme is None else quantize(x, scheme, **self.held._given(name, x.device))
        return matmul(rows, weight, bias, x.dtype, batch_invariant=envs.VLLM_BATCH_INVARIANT)


def _linear(x: Tensor, handle: Tensor, bias: Tensor | None, width: int) -> Tensor:
    """It is opaque and finds its weights by the handle, so no graph that vLLM caches depends on a spec."""
    method = _METHODS[handle.data_ptr()]
    found = [method.multiply(name, x, bias if bias is None else bias[rows]) for name, rows in method.runs]
    return found[0] if len(found) == 1 else torch.cat(found, -1)


def _result(x: Tensor, handle: Tensor, bias: Tensor | None, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


direct_register_custom_op("qgen_linear", _linear, fake_impl=_result)
