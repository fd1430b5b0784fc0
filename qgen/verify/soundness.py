"""Whether a spec's own arithmetic holds up, whichever backend runs it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qgen.dsl.ir.formats import Format
from qgen.dsl.ir.program import Branch
from qgen.dsl.ir.records import CODES
from qgen.runtime.core.scheme import Variant
from qgen.runtime.core.shapes import round_up
from qgen.runtime.ops.convert import dequantize, quantize
from qgen.verify import samples, sweeps
from qgen.verify.blame import blame, cell_around, place
from qgen.verify.compiling import required_inputs
from qgen.verify.findings import Finding, Topic, number
from qgen.verify.shrink import shrink
from qgen.verify.trace import Trace

FAR_OFF = 0.5
"""An error, as a share of the block's largest magnitude."""

NOTED_EXPONENTS = 100
"""Beyond these, it is no news that a field runs out of range."""


@dataclass(frozen=True)
class Soundness:
    variant: Variant
    branch: Branch
    file: str | None

    def findings(self) -> Iterator[Finding]:
        if self.branch.quantize is None:
            yield from self._code_points()
            return
        yield from self._finite_input()
        yield from self._zeros()
        yield from self._ordinary_input()
        yield from self._range()
        yield from self._containment()

    def _round_trip(self, x: Tensor) -> Tensor:
        arch, given = next(iter(self.variant.archs), None), required_inputs(self.variant)
        q = quantize(x, self.variant.scheme, backend="torch", arch=arch, **given)
        return dequantize(q, backend="torch")

    def _finite_input(self) -> Iterator[Finding]:
        """One finding for each operation that is to blame, with the mildest input that trips it."""
        assert self.branch.quantize
        by_dtype = any(node.op == "round_input" for node in self.branch.quantize.nodes)
        seen: set[tuple[int, Topic]] = set()
        for dtype in (torch.float32, torch.bfloat16, torch.float16) if by_dtype else (torch.float32,):
            for sweep in sweeps.sweeps(self.branch.levels):
                cases = sweep.cases.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
                unsound = Trace(self.branch, cases.flatten(0, 1), len(cases)).unsound()
                failing: dict[Topic, list[int]] = {}
                for case in unsound.view(len(cases), -1).any(1).nonzero().flatten().tolist():
                    failing.setdefault(sweep.topic(case), []).append(case)
                for topic, found in failing.items():
                    for case in (found[0], found[-1]):
                        yield from self._explain(sweep.describe(case), topic, cases[case], seen)

    def _explain(self, what: str, topic: Topic, x: Tensor, seen: set[tuple[int, Topic]]) -> Iterator[Finding]:
        def culprit(x: Tensor) -> int | None:
            found = blame(Trace(self.branch, x), self.file)
            return found.node if found else None

        node = culprit(x)
        # What fails on zeros or on ordinary values needs no second telling for tiny ones.
        if node is None or seen & {(node, topic), (node, "ordinary"), (node, "zero")}:
            return
        seen.add((node, topic))
        x = shrink(x, lambda smaller: culprit(smaller) == node)
        if found := blame(Trace(self.branch, x), self.file):
            yield Finding(True, topic, f"{what} {found.outcome}: {found.reason}", x)

    def _zeros(self) -> Iterator[Finding]:
        x = torch.zeros(sweeps.block_shape(self.branch.levels[0]))
        if not _finite_and_nonzero(self._round_trip(x)):
            return
        x = shrink(x, lambda smaller: _finite_and_nonzero(self._round_trip(smaller)))
        reach = torch.stack([self._with_code(x, code)[0, 0, 0] for code in range(1 << self.variant.bits)])
        reach = reach[reach.isfinite()]
        has_zero = any(0 in _values(format) for format in self.branch.formats)
        start = f"an all-zero block reads back as {number(self._round_trip(x).flatten()[0].item())}"
        if (reach == 0).any():
            yield Finding(True, "zero", f"{start}, though another code would give 0", x)
        elif has_zero and not reach.min() < 0 < reach.max():
            yield Finding(True, "zero", f"{start}: no code comes to 0 under the fields that it stores", x)
        else:
            yield Finding(False, "zero", f"{start}, since no code stands for 0", x)

    def _with_code(self, x: Tensor, code: int, cases: int = 1) -> Tensor:
        """What `code` decodes to under the fields that `x` gets."""
        trace = Trace(self.branch, x, cases, {CODES: torch.full((1, 1, 1), code, dtype=torch.int32)})
        return trace.numbers(trace.output)

    def _ordinary_input(self) -> Iterator[Finding]:
        shape = sweeps.block_shape(self.branch.levels[0])
        x = samples.normal((1, max(8, shape[1]), max(32, shape[2])))
        signal, noise = x.square().sum(), (self._round_trip(x) - x).square().sum()
        if noise.isfinite() and noise > FAR_OFF * signal:
            sqnr = 10 * math.log10(signal / noise)
            message = f"random data reads back with an SQNR of only {sqnr:.1f} dB: does decode undo encode?"
            yield Finding(False, "ordinary", message)
        elif self._misses(x := torch.full(shape, 3.0)):
            x = shrink(x, lambda smaller: bool(smaller.all()) and self._misses(smaller))
            found = number(self._round_trip(x).flatten()[0].item())
            yield Finding(False, "ordinary", f"a constant block of 3 reads back as {found}", x)

    def _misses(self, x: Tensor) -> bool:
        y = self._round_trip(x)
        return bool(y.isfinite().all() and (y - x).abs().max() > FAR_OFF * x.abs().max())

    def _range(self) -> Iterator[Finding]:
        """Where accuracy ends because a field's format does."""
        sweep = sweeps.mixed(self.branch.levels[0])
        count, x = len(sweep.cases), sweep.cases.flatten(0, 1)
        trace = Trace(self.branch, x, count)

        def largest(values: Tensor) -> Tensor:
            return values.abs().flatten(1).amax(1)

        lost = largest(trace.numbers(trace.output) - x) > FAR_OFF * largest(x)
        lost &= ~lost[0] & (torch.tensor(sweep.exponents).abs() <= NOTED_EXPONENTS)
        # A field of zero does harm only where it leaves the codes no say, as a scale does.
        by_code = [self._with_code(x, code, count) for code in (0, 1)]
        codes_lost = largest(by_code[0] - by_code[1]) == 0
        told: set[Topic] = set()
        for field in self.branch.fields:
            position, format = trace.results[field.name], field.format
            node = trace.nodes[position]
            wanted, held = largest(trace.numbers(node.args[0])), largest(trace.numbers(position))
            too_large, too_small = wanted > max(format.max, -format.min), (wanted > 0) & (held == 0)
            for end, beyond in (
                (f"overflows {format.name}, which ends at {number(format.max)}", too_large),
                (f"rounds to zero in {format.name}", too_small & codes_lost),
            ):
                found = (lost & beyond).nonzero().flatten().tolist()
                if found and (topic := sweep.topic(found[0])) not in told:
                    told.add(topic)
                    why = f"{field.name}, stored at {place(node, self.file)}, {end}"
                    yield Finding(False, topic, f"{sweep.describe(found[0])} is lost: {why}")

    def _containment(self) -> Iterator[Finding]:
        assert self.branch.quantize
        levels = self.branch.levels
        reduced = {node.level for node in self.branch.quantize.nodes if node.op == "reduce"}
        shared = next((level for level in reversed(levels) if level in reduced), levels[0])
        clean = samples.normal(samples.ragged_shape(levels))
        if rotation := self.branch.rotation:  # a run shares all that is in it
            clean = samples.normal(
                (*clean.shape[:2], round_up(clean.shape[2] + rotation.size, rotation.size))
            )
            shared = replace(shared, columns=shared.columns and max(shared.columns, rotation.size))
        before, spreading, hidden = self._round_trip(clean).view(torch.int32), [], []
        for value in (math.nan, math.inf):
            x = clean.clone()
            x[0, 0, 0] = value
            y = self._round_trip(x)
            changed = y.view(torch.int32) != before
            if y[cell_around(levels[0], (0, 0, 0))].isfinite().all():
                hidden.append(number(value))
            changed[cell_around(levels[0], (0, 0, 0))] = False
            if changed.any():
                spreading.append(number(value))
            changed[cell_around(shared, (0, 0, 0))] = False
            if changed.any():
                yield Finding(
                    True, "non-finite", f"{number(value)} changes blocks that share nothing with it", x
                )
        if spreading:
            message = (
                f"one {' or '.join(spreading)} spoils other blocks, as they share a statistic per {shared}"
            )
            yield Finding(False, "non-finite", message)
        if hidden:
            yield Finding(
                False, "non-finite", f"a block that holds {' or '.join(hidden)} reads back as finite"
            )

    def _code_points(self) -> Iterator[Finding]:
        fields = {field.name: samples.ones(field.format) for field in self.branch.fields}
        for code in range(1 << self.variant.bits):
            if all(math.isfinite(format.value(code)) for format in self.branch.formats):
                stored = fields | {CODES: torch.full((1, 1, 1), code, dtype=torch.int32)}
                if found := blame(Trace(self.branch, torch.zeros(1), stored=stored), self.file):
                    yield Finding(
                        True, "codes", f"code {code} under fields of 1 {found.outcome}: {found.reason}"
                    )
                    return


def _finite_and_nonzero(y: Tensor) -> bool:
    return bool(y.isfinite().all() and y.any())


def _values(format: Format) -> Iterator[float]:
    return map(format.value, range(1 << format.bits))
