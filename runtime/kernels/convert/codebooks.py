"""Storing a codebook. Every backend's kernels read the one that was passed, and leave its field alone."""

from typing import Any

from qgen.runtime.core import packing
from qgen.runtime.core.layouts import ROW_MAJOR
from qgen.runtime.core.operand import Quantized, Sizes
from qgen.runtime.jit.dispatch import Launcher, Run
from qgen.runtime.kernels.convert.problem import ConvertProblem, Slots


def storing(problem: ConvertProblem, launcher: Launcher) -> Launcher:
    """A cache keeps its own."""
    output = problem.output
    if (
        not isinstance(output, Quantized)
        or not (book := output.variant.codebook)
        or isinstance(problem.routing, Slots)
    ):
        return launcher
    end, passed = len(problem.input.arrays) + len(output.arrays), problem.given[book.name]
    given = end + list(problem.given).index(book.name)
    assert passed is not None

    def sized(sizes: Sizes) -> Run:
        launch, cells = launcher(sizes), book.level.cells(*sizes.size)

        def run(arrays: list[Any]) -> None:
            if 0 not in cells:
                bits = packing.widened(arrays[given].as_strided(cells, passed.strides), book.format)
                packing.write_field(arrays[end - 1], book, ROW_MAJOR, bits)
            launch(arrays)

        return run

    return sized
