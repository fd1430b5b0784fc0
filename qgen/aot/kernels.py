"""The programs behind a build's calls, by the implementation that each architecture takes by default."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from qgen.aot.calls import OPS, Use, dry_run
from qgen.compiler.named import Named, producer_from
from qgen.runtime.jit import cache
from qgen.runtime.jit.cuda_program import CudaProgram
from qgen.verify.compiling import summary


class Source(NamedTuple):
    """A CUDA file, and its compiler's options."""

    text: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    scheme: Named
    uses: tuple[Use, ...]
    """A producer travels as the word that names it."""
    arch: str
    folder: Path


class Found(NamedTuple):
    sources: list[Source]
    entries: dict[str, bytes]
    """The other backends' kernels, which are compiled already."""


def find(task: Task) -> Found | str:
    """Or what went wrong. It runs in a worker, whose Triton compiles rather than interprets."""
    os.environ["QGEN_KERNELS"], os.environ["QGEN_NO_COMPILE"] = str(task.folder), "0"
    sources: list[Source] = []
    scheme = task.scheme.scheme()
    with cache.recording() as entries:
        for use in task.uses:
            if use.op == "quantize" and scheme.on(task.arch).quantizer is None:
                continue
            try:
                called = use if use.op in OPS else replace(use, op=producer_from(str(use.op)))
                for program in (
                    each for noted in dry_run(scheme, called, task.arch) for each in noted.programs()
                ):
                    if isinstance(program, CudaProgram):
                        sources.append(Source(program.source, program.options))
                    else:
                        program.compile()
            except Exception as error:
                return f"{use.op}: {summary(error)}"
    return Found(sources, entries)
