"""Whether a backend gives the bytes that the reference gives on the CPU."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qgen.dsl.ir.levels import COLUMN
from qgen.runtime.core.archs import arch_of
from qgen.runtime.core.dtypes import SIGNED
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.shapes import Triple
from qgen.runtime.core.tensor import QuantizedTensor
from qgen.runtime.ops.convert import dequantize, quantize
from qgen.verify import samples
from qgen.verify.compiling import required_inputs, summary
from qgen.verify.findings import Finding
from qgen.verify.shrink import shrink


@dataclass(frozen=True)
class Agreement:
    scheme: Scheme
    backend: str
    device: torch.device
    arch: str | None
    """None for the device's own."""

    def finding(self) -> Finding | None:
        """Only the first difference: the others are likely to have the same cause."""
        try:
            return self._decoding() or self._encoding()
        except Exception as error:
            return Finding(True, "backends", f"the {self.backend} backend fails: {summary(error)}")

    @property
    def _arch(self) -> str | None:
        return self.arch or arch_of(self.device)

    def _fault(self, what: str, difference: str | None, x: Tensor | None = None) -> Finding:
        message = f"the {self.backend} backend differs from the reference on {what}: {difference}"
        return Finding(True, "backends", message, x)

    def _cases(self) -> dict[torch.dtype, Triple]:
        """Another architecture changes only arithmetic and casts, and one case tries those."""
        cases = samples.kernel_cases(self.scheme.on(self._arch).levels)
        return cases if self.arch is None else {torch.float32: cases[torch.float32]}

    def _decoding(self) -> Finding | None:
        for dtype, (_, _, columns) in self._cases().items():
            q = samples.every_code(self.scheme.on(self._arch), self._arch, columns)
            if difference := self._dequantized(q, dtype):
                return self._fault(f"decoding every code to {dtype}", difference)
        return None

    def _encoding(self) -> Finding | None:
        for what, x, given in self._trials():
            if self._round_trip(x, given):
                return self._smallest(what, x, given)
        return None

    def _trials(self) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
        variant, cases = self.scheme.on(self._arch), self._cases()
        if variant.quantizer is None:
            return
        required = required_inputs(variant)
        for dtype, shape in cases.items():
            for what, x in samples.edge_inputs(variant.levels[0], shape, dtype):
                yield what, x, required
        if by_column := [each.name for each in variant.inputs if each.level == COLUMN]:
            x = samples.normal(shape := cases[torch.float32])
            weights = samples.normal(shape[-1:], seed=1).abs() + 0.1
            yield (
                "random data, given a value for each column",
                x,
                required | dict.fromkeys(by_column, weights),
            )
        ties = samples.ties(variant, cases[torch.float32][2])
        yield "every code point and tie", ties, required
        if ones := dict.fromkeys(variant.quantizer.givable, 1.0):  # the scale is then 1 under any rule
            what = f"every code point and tie, given {', '.join(f'{name}=1' for name in ones)}"
            yield what, torch.cat([ties, ties * 2]), required | ones

    def _smallest(self, what: str, x: Tensor, given: Mapping[str, Any]) -> Finding:
        # Each new width would compile more kernels.
        x = shrink(x, lambda smaller: self._round_trip(smaller, given) is not None, keep_width=True)
        return self._fault(what, self._round_trip(x, given) or "not on every run", x)

    def _round_trip(self, x: Tensor, given: Mapping[str, Any]) -> str | None:
        expected = quantize(x, self.scheme, backend="torch", arch=self._arch, **given)
        moved = tree_map_only(Tensor, lambda each: each.to(self.device), dict(given))
        found = quantize(x.to(self.device), self.scheme, backend=self.backend, arch=self.arch, **moved)
        # A wrong field makes wrong codes, so the fields are the better clue.
        for name in reversed(expected.parts):
            if difference := _difference(name, found.parts[name], expected.parts[name]):
                return difference
        return self._dequantized(expected, x.dtype)

    def _dequantized(self, q: QuantizedTensor, dtype: torch.dtype) -> str | None:
        found = dequantize(q.to(self.device), dtype, backend=self.backend, arch=self.arch)
        return _difference("dequantized", found, dequantize(q, dtype, backend="torch"))


def _difference(name: str, found: Tensor, expected: Tensor) -> str | None:
    size = expected.element_size()
    ours, theirs = (tensor.view(SIGNED[size]).cpu() for tensor in (found, expected))
    if torch.equal(ours, theirs):
        return None
    at = (ours != theirs).nonzero()[0].tolist()
    wrong, right = (f"0x{int(bits[tuple(at)]) % 256**size:0{2 * size}X}" for bits in (ours, theirs))
    return f"{name}{at} is {wrong}, not {right}"
