"""A checkpoint's transformers model, whose blocks are read from the files only while they run."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from qgen import pretrained, slabs
from qgen.checkpoints import Checkpoint, structure
from qgen.checkpoints.plan import Plan, make
from qgen.models import chain
from qgen.nn.structure import is_transposed, weight_names
from qgen.runtime.core.operand import Matrix
from qgen.runtime.core.scheme import Scheme

EXPERT = re.compile(r"\.(\d+)\.(\w+)\.weight$")


def place_of(name: str) -> tuple[int, bool]:
    """A tensor's expert, and whether it follows that expert's gate."""
    match = EXPERT.search(name)
    return (int(match[1]), match[2] in ("up_proj", "w3")) if match else (0, False)


class Streamed:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.model = structure.hollow(plan.source, pretrained.dtype_on(device)).eval()
        self.tensors: dict[str, list[str]] = {}
        """Those that make up each of the model's parameters: by expert, and then the gate first."""
        for name in sorted(plan.weights.roles, key=place_of):
            self.tensors.setdefault(self._role(name).target, []).append(name)
        self.chosen = {
            name: own
            for name, module in self.model.named_modules()
            if (own := tuple(each for each in weight_names(module) if self.quantized(f"{name}.{each}")))
        }
        self.blocks = chain.blocks_of(self.model, self.chosen)
        self._stored = {
            id(hollow): name
            for name, hollow in self.model.named_parameters(remove_duplicate=False)
            if name in self.tensors
        }
        """A tied weight is in the files under one of its names."""

    @classmethod
    def of(cls, source: Checkpoint, scheme: Scheme, device: torch.device) -> "Streamed":
        """With every weight that `qgen convert` would quantize."""
        return cls(make(source, scheme, None, False, (), "qgen"), device)

    def _role(self, name: str) -> structure.Role:
        return self.plan.structure.roles[self.plan.weights.origin(name)]

    def quantized(self, parameter: str) -> list[str]:
        return [name for name in self.tensors.get(parameter, ()) if name in self.plan.quantized]

    def around(self, head: bool = True) -> contextlib.AbstractContextManager[None]:
        """Meanwhile all but the blocks have their values."""
        left = None if head or not self.blocks else self.model.get_output_embeddings()  # type: ignore[operator]
        within = tuple(f"{block}." for block in self.blocks)
        modules = self.model.named_modules()
        return self._filled({n: m for n, m in modules if m is not left and not f"{n}.".startswith(within)})

    def loaded(self, block: str) -> contextlib.AbstractContextManager[None]:
        """What lies outside the blocks, named "", is left to `around`."""
        return self._filled(
            dict(self.model.get_submodule(block).named_modules(prefix=block)) if block else {}
        )

    @contextlib.contextmanager
    def _filled(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        values: dict[int, Tensor] = {}
        with contextlib.ExitStack() as stack:
            for name, module in modules.items():
                for held in (module._parameters, module._buffers):
                    for own, hollow in held.items():
                        if hollow is None:
                            continue
                        if (key := id(hollow)) not in values:
                            parameter = self._stored.get(key, f"{name}.{own}".lstrip("."))
                            values[key] = self._value(parameter, module, hollow).to(self.device, hollow.dtype)
                        stack.callback(held.__setitem__, own, hollow)  # type: ignore[arg-type]
                        held[own] = values[key]  # type: ignore[assignment]
            yield

    def _value(self, parameter: str, module: nn.Module, hollow: Tensor) -> Tensor:
        names = self.tensors.get(parameter, [])
        if not names and not hollow.is_meta:
            return hollow
        role = self._role(names[0]) if names else None
        if role is None or (role.reworked and role.kind in ("linear", "other")):
            raise ValueError(f"cannot calibrate: the checkpoint does not hold {parameter} as the model does")
        if role.kind == "other":
            return self.plan.weights.plain(names[0])
        joined = self.weight(parameter, self.plan.weights.matrix)
        return joined.mT if is_transposed(module) else joined

    def weight(self, parameter: str, matrix: Callable[[str], Matrix]) -> Tensor:
        """Its values as [..., N, K], from a `matrix` for each of its tensors that the plan quantizes."""
        names = self.tensors[parameter]
        parts = [
            slabs.values(
                (matrix if name in self.plan.quantized else self.plan.weights.matrix)(name).to(self.device),
                torch.float32,
            )
            for name in names
        ]
        module, _, own = parameter.rpartition(".")
        if parts[0].ndim == getattr(self.model.get_submodule(module), own).ndim:
            return parts[0]
        return torch.cat(parts).unflatten(0, (place_of(names[-1])[0] + 1, -1))
