"""What a text adds to a conversion: a scheme for each layer, and calibrated rounding that can resume."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qgen import pretrained, slabs
from qgen.checkpoints import structure
from qgen.checkpoints.plan import Plan
from qgen.checkpoints.resuming import Progress
from qgen.checkpoints.staging import Ranks
from qgen.models import blockwise, mixing, sensitivity
from qgen.models.hessians import Hessians
from qgen.models.products import Chosen, parameters, weight_named
from qgen.nn.structure import is_transposed, weight_names
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor, empty

EXPERT = re.compile(r"\.(\d+)\.(\w+)\.weight$")
SENSITIVITY_WINDOWS = 16


def _place(name: str) -> tuple[int, bool]:
    """A tensor's expert, and whether it follows that expert's gate."""
    match = EXPERT.search(name)
    return (int(match[1]), match[2] in ("up_proj", "w3")) if match else (0, False)


def _by_parameter(plan: Plan) -> dict[str, list[str]]:
    """The tensors that make up each of the model's parameters: by expert, and then the gate first."""

    found: dict[str, list[str]] = {}
    for name in sorted(plan.weights.roles, key=_place):
        found.setdefault(plan.structure.roles[plan.weights.origin(name)].target, []).append(name)
    return found


def _chosen(model: nn.Module, plan: Plan) -> Chosen:
    tensors, found = _by_parameter(plan), dict[str, tuple[str, ...]]()
    for name, module in model.named_modules():
        held = {weight: tensors.get(f"{name}.{weight}", ()) for weight in weight_names(module)}
        if own := tuple(w for w, names in held.items() if any(each in plan.quantized for each in names)):
            found[name] = own
    return found


def mix(
    plan: Plan,
    schemes: Sequence[Scheme],
    bits: float,
    calibrates: bool,
    windows: list[Tensor],
    device: torch.device,
    ranks: Ranks,
    advance: blockwise.Advance,
) -> None:
    """Gives each weight its scheme, and notes the choice."""
    groups, tensors = mixing.groups(plan.quantized), _by_parameter(plan)
    shapes = {name: plan.weights.shape(name) for name in plan.quantized}
    sizes = [
        [sum(empty(s, shapes[name], device="meta").nbytes for name in own) for s in schemes] for own in groups
    ]
    values = sum(shape.numel() for shape in shapes.values())
    if (least := 8 * sum(map(min, sizes)) / values) > bits:
        raise ValueError(f"no mix of these schemes fits {bits:g} bits: the smallest takes {least:.3f}")
    model = pretrained.load_model(plan.source, dtype=pretrained.dtype_on(device), device=device)
    own, chosen = [each.to(device) for each in windows[ranks.rank :: ranks.count]], _chosen(model, plan)
    damage = Counter[tuple[str, Scheme]]()
    # Rounded as it will be, since error feedback helps some layers far more than others.
    for scheme in schemes:
        weights = (
            blockwise.rounded_weights(model, own, chosen, scheme, total=ranks.total) if calibrates else {}
        )
        weights |= {
            p: slabs.quantized(weight_named(model, p), scheme) for p in parameters(chosen) if p not in weights
        }
        for found in ranks.each(
            functools.partial(sensitivity.measure, model, own[:SENSITIVITY_WINDOWS], chosen, weights)
        ):
            damage.update({(name, scheme): cost for name, cost in found.items()})  # type: ignore[misc]
        advance(str(scheme), 1)
    parameter = {name: target for target, names in tensors.items() for name in names}
    damages = [
        [sum(damage[p, s] for p in {parameter[name] for name in own}) for s in schemes] for own in groups
    ]
    choices = mixing.best(sizes, damages, int(bits * values / 8))
    plan.schemes = {
        name: schemes[choice] for own, choice in zip(groups, choices, strict=True) for name in own
    }
    taken = 8 * sum(own[choice] for own, choice in zip(sizes, choices, strict=True)) / values
    plan.notes.append(f"The mix takes {taken:.3f} bits a value:")
    plan.notes += [
        f"  {schemes[choice]}: {_listed(own)}" for own, choice in zip(groups, choices, strict=True)
    ]


def _listed(names: list[str]) -> str:
    layers = [name.removesuffix(".weight") for name in names]
    return ", ".join(
        [layers[0], *(each.rpartition(".")[2] for each in layers[1:])]
        if len(names) <= 3
        else [layers[0], "..."]
    )


@contextlib.contextmanager
def rounding(
    plan: Plan,
    windows: list[Tensor],
    dest: Path,
    device: torch.device,
    ranks: Ranks,
    advance: blockwise.Advance,
) -> Iterator[None]:
    """Meanwhile the plan has its rounded weights. They wait beside `dest`, and stay there after a failure."""
    settings = [
        str(torch.cat(windows, 1).tolist()),
        str(len(windows)),
        *(f"{n} {plan.scheme_of(n).key}" for n in plan.quantized),
    ]
    progress, model = (
        Progress(dest, plan.source, settings, ranks),
        structure.hollow(plan.source, pretrained.dtype_on(device)),
    )
    with progress:
        rounder = _FromFiles(plan, model, progress, device)
        chosen, own = _chosen(model, plan), [each.to(device) for each in windows[ranks.rank :: ranks.count]]
        blocks = blockwise.blocks_of(model, chosen)
        with rounder.loaded("", [block for block in blocks if block]):
            blockwise.calibrate_blocks(model, own, chosen, rounder, advance, ranks.total)
        plan.rounded = progress.done()
        if rounder.fallbacks:
            plan.notes.append(blockwise.fallback_note(rounder.fallbacks))
        if missed := [name for name in plan.quantized if name not in plan.rounded]:
            plan.notes.append(
                f"{len(missed)} weights outside the blocks are rounded to nearest: {missed[0]}, ..."
            )
        yield


class _FromFiles:
    def __init__(self, plan: Plan, model: nn.Module, progress: Progress, device: torch.device) -> None:
        self.plan, self.model, self.progress, self.device, self.fallbacks = plan, model, progress, device, 0
        self.tensors = _by_parameter(plan)

    @contextlib.contextmanager
    def loaded(self, block: str, without: Sequence[str] = ()) -> Iterator[None]:
        """A head is left out with the blocks, as nothing runs after the last."""
        head = getattr(self.model, "get_output_embeddings", lambda: None)() if without else None
        tied: dict[int, str] = {
            id(p): n for n, p in self.model.named_parameters(remove_duplicate=False) if n in self.tensors
        }
        with contextlib.ExitStack() as stack:
            for name, module in self.model.get_submodule(block).named_modules(prefix=block):
                if module is head or any(f"{name}.".startswith(f"{each}.") for each in without):
                    continue
                for held in (module._parameters, module._buffers):
                    for own, hollow in held.items():
                        if hollow is not None:
                            value = self._value(
                                tied.get(id(hollow), f"{name}.{own}".lstrip(".")), module, hollow
                            )
                            stack.callback(held.__setitem__, own, hollow)  # type: ignore[arg-type]
                            held[own] = value.to(self.device, hollow.dtype)  # type: ignore[assignment]
            yield

    def _value(self, parameter: str, module: nn.Module, hollow: Tensor) -> Tensor:
        names, roles = self.tensors.get(parameter, []), self.plan.structure.roles
        if not names and not hollow.is_meta:
            return hollow
        role = roles[self.plan.weights.origin(names[0])] if names else None
        if role is None or (role.reworked and role.kind in ("linear", "other")):
            raise ValueError(f"cannot calibrate: the checkpoint does not hold {parameter} as the model does")
        if role.kind == "other":
            return self.plan.weights.plain(names[0])
        joined = self._joined(
            parameter, hollow.ndim, lambda name: slabs.values(self.plan.weights.matrix(name), torch.float32)
        )
        return joined.mT if is_transposed(module) else joined

    def _joined(self, parameter: str, rank: int, value: Callable[[str], Tensor]) -> Tensor:
        parts = [value(name).to(self.device) for name in self.tensors[parameter]]
        if parts[0].ndim == rank:
            return parts[0]
        return torch.cat(parts).unflatten(0, (_place(self.tensors[parameter][-1])[0] + 1, -1))

    def _quantized(self, parameters: Any) -> list[str]:
        return [name for each in parameters for name in self.tensors[each] if name in self.plan.quantized]

    def has(self, names: list[str]) -> bool:
        return all(name in self.progress.earlier for name in self._quantized(names))

    def round(self, hessians: dict[str, Hessians]) -> dict[str, Tensor]:
        found: Mapping[str, Any] = self.progress.earlier
        if not self.has(list(hessians)):
            found = {
                name: self._rounded(name, p, own)
                for p, own in hessians.items()
                for name in self._quantized([p])
            }
            self.progress.add(found)

        def value(name: str) -> Tensor:
            x = found[name] if name in self.plan.quantized else self.plan.weights.matrix(name)
            return slabs.values(x.to(self.device), torch.float32).float()

        return {name: self._joined(name, weight_named(self.model, name).ndim, value) for name in hessians}

    def _rounded(self, name: str, parameter: str, hessians: Hessians) -> QuantizedTensor:
        plan = self.plan
        weight = slabs.values(plan.weights.matrix(name).to(self.device), torch.float32)
        own = [hessians[_place(name)[0] * (len(hessians) > 1)]] if weight.ndim == 2 else hessians
        options = plan.shared(name, self.device) | {"arch": slabs.ARCH}
        weight = weight.float() if weight.dtype == torch.float64 else weight
        q, fallbacks = blockwise.rounded_as(name, weight, plan.scheme_of(name), own, **options)
        self.fallbacks += fallbacks
        return q
