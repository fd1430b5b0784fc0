"""What a text adds to a conversion: calibrated rounding that can resume, and a scheme for each layer."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qgen import slabs
from qgen.checkpoints.plan import Plan
from qgen.checkpoints.resuming import Progress
from qgen.checkpoints.staging import Ranks
from qgen.models import blockwise, mixing, sensitivity
from qgen.models.hessians import Hessians
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor, empty
from qgen.streaming import Streamed, place_of

SENSITIVITY_WINDOWS = 16


@contextlib.contextmanager
def refined(
    plan: Plan,
    ranks: Ranks,
    windows: list[Tensor],
    dest: Path,
    device: torch.device,
    advance: blockwise.Advance,
    calibrates: bool,
    mixed: tuple[Sequence[Scheme], float] | None,
) -> Iterator[None]:
    """Meanwhile the plan has its rounded weights. They wait beside `dest`, and stay there after a failure.

    `mixed` has the schemes to choose from, and the bits a value that they may take.
    """
    schemes, bits = mixed or ([plan.scheme], None)
    settings = [*plan.quantized, *(each.key for each in schemes), f"{bits} {calibrates} {plan.form is None}"]
    streamed = Streamed(plan, device)
    with Progress(dest, plan.source, [*settings, fingerprint(windows)], ranks) as progress:
        calibrator = Calibrator(streamed, windows, progress, advance)
        with streamed.around(head=bits is not None):
            if bits is not None:
                _mix(calibrator, schemes, bits, calibrates)
            if calibrates:
                plan.rounded = calibrator.rounded(plan, "final")
        yield


def fingerprint(windows: Sequence[Tensor]) -> str:
    return str([each.tolist() for each in windows])


class Calibrator:
    """Rounds a streamed model for a text, of which each rank takes its share."""

    def __init__(
        self, streamed: Streamed, windows: Sequence[Tensor], progress: Progress, advance: blockwise.Advance
    ) -> None:
        self.streamed, self.progress, self.advance, self.ranks = streamed, progress, advance, progress.ranks
        self.windows = [each.to(streamed.device) for each in windows[self.ranks.rank :: self.ranks.count]]

    def rounded(self, plan: Plan, stage: str) -> Mapping[str, QuantizedTensor]:
        """The weights in the blocks. The plan notes what falls short."""
        streamed, rounder = self.streamed, _FromFiles(self.streamed, plan, self.progress, stage)
        blockwise.calibrate_blocks(
            streamed.model, self.windows, streamed.chosen, rounder, self.advance, self.ranks.total
        )
        done = self.progress.done(stage)
        if rounder.fallbacks:
            plan.notes.append(blockwise.fallback_note(rounder.fallbacks))
        if missed := [name for name in plan.quantized if name not in done]:
            plan.notes.append(
                f"{len(missed)} weights outside the blocks are rounded to nearest: {missed[0]}, ..."
            )
        return done

    def weights(self, scheme: Scheme, calibrates: bool) -> tuple[Callable[[str], Tensor], list[str]]:
        """Each parameter's values in one scheme, and the notes. The stage is the scheme's key."""
        plan = dataclasses.replace(self.streamed.plan, scheme=scheme, schemes={}, notes=[])
        done = self.rounded(plan, scheme.key) if calibrates else {}

        def matrix(name: str) -> QuantizedTensor:
            if name in done:
                return done[name]
            return slabs.quantized(plan.weights.matrix(name).to(self.streamed.device), scheme)

        return functools.partial(self.streamed.weight, matrix=matrix), plan.notes


class _FromFiles:
    def __init__(self, streamed: Streamed, plan: Plan, progress: Progress, stage: str) -> None:
        self.streamed, self.plan, self.progress, self.stage = streamed, plan, progress, stage
        self.earlier, self.fallbacks = progress.done(stage), 0

    def loaded(self, block: str) -> contextlib.AbstractContextManager[None]:
        return self.streamed.loaded(block)

    def has(self, names: list[str]) -> bool:
        return all(name in self.earlier for each in names for name in self.streamed.quantized(each))

    def round(self, hessians: dict[str, Hessians]) -> dict[str, Tensor]:
        found: Mapping[str, Any] = self.earlier
        if not self.has(list(hessians)):
            found = {
                name: self._rounded(name, own)
                for parameter, own in hessians.items()
                for name in self.streamed.quantized(parameter)
            }
            self.progress.add(self.stage, found)
        return {parameter: self.streamed.weight(parameter, found.__getitem__) for parameter in hessians}

    def _rounded(self, name: str, hessians: Hessians) -> QuantizedTensor:
        plan, device = self.plan, self.streamed.device
        weight = slabs.values(plan.weights.matrix(name).to(device), torch.float32)
        own = [hessians[place_of(name)[0] * (len(hessians) > 1)]] if weight.ndim == 2 else hessians
        options = plan.shared(name, device) | {"arch": slabs.ARCH}
        weight = weight.float() if weight.dtype == torch.float64 else weight
        q, fallbacks = blockwise.rounded_as(name, weight, plan.scheme_of(name), own, **options)
        self.fallbacks += fallbacks
        return q


def _mix(calibrator: Calibrator, schemes: Sequence[Scheme], bits: float, calibrates: bool) -> None:
    """Gives each weight its scheme, and notes the choice."""
    plan, progress = calibrator.streamed.plan, calibrator.progress
    groups, shapes = mixing.groups(plan.quantized), {n: plan.weights.shape(n) for n in plan.quantized}
    sizes = [
        [sum(empty(s, shapes[name], device="meta").nbytes for name in own) for s in schemes] for own in groups
    ]
    values = sum(shape.numel() for shape in shapes.values())
    if (least := 8 * sum(map(min, sizes)) / values) > bits:
        raise ValueError(f"no mix of these schemes fits {bits:g} bits: the smallest takes {least:.3f}")
    # The choice is kept, since another would not match the blocks that are rounded already.
    if not progress.done("mix"):
        best = mixing.best(sizes, _damages(calibrator, groups, schemes, calibrates), int(bits * values / 8))
        progress.add("mix", {"choices": torch.tensor(best)})
    choices = progress.done("mix")["choices"].tolist()
    for scheme in schemes:
        progress.drop(scheme.key)
    chosen = list(zip(groups, choices, strict=True))
    plan.schemes = {name: schemes[choice] for own, choice in chosen for name in own}
    taken = 8 * sum(own[choice] for own, choice in zip(sizes, choices, strict=True)) / values
    plan.notes.append(f"The mix takes {taken:.3f} bits a value:")
    plan.notes += [f"  {schemes[choice]}: {_listed(own)}" for own, choice in chosen]


def _damages(
    calibrator: Calibrator, groups: list[list[str]], schemes: Sequence[Scheme], calibrates: bool
) -> list[list[float]]:
    streamed, windows = calibrator.streamed, calibrator.windows[:SENSITIVITY_WINDOWS]
    # Rounded as they will be, since error feedback helps some layers far more than others.
    candidates = [calibrator.weights(scheme, calibrates)[0] for scheme in schemes]
    damage = Counter[tuple[str, int]]()
    for found in calibrator.ranks.each(
        lambda: sensitivity.measure(streamed.model, windows, streamed.chosen, candidates, streamed.loaded)
    ):
        damage.update(found)
    calibrator.advance("the mix", 1)
    parameter = {name: target for target, names in streamed.tensors.items() for name in names}
    return [
        [sum(damage[p, number] for p in {parameter[name] for name in own}) for number in range(len(schemes))]
        for own in groups
    ]


def _listed(names: list[str]) -> str:
    layers = [name.removesuffix(".weight") for name in names]
    return ", ".join(
        [layers[0], *(each.rpartition(".")[2] for each in layers[1:])]
        if len(names) <= 3
        else [layers[0], "..."]
    )
