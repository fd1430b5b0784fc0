"""The kernels behind rehearsed calls, by the backend that each architecture takes by default."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from qgen.ahead.calls import OPS, Use, rehearse
from qgen.runtime import backends, cache
from qgen.runtime.cuda import backend as cuda
from qgen.runtime.cuda import matmul as hopper
from qgen.runtime.cuda import nvrtc
from qgen.runtime.matmul.pairs import Sort, Sum
from qgen.runtime.matmul.product import Product
from qgen.verify.compiling import summary
from qgen.verify.named import Named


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
    """Triton's kernels, which are compiled already."""
    failure: str | None = None


def find(task: Task) -> Found:
    """In a worker, whose Triton compiles rather than interprets."""
    from qgen.cli.arguments import producer_from

    os.environ["QGEN_KERNELS"], os.environ["QGEN_NO_COMPILE"] = str(task.folder), "0"
    sources: list[Source] = []
    scheme = task.scheme.scheme()
    with cache.recording() as entries:
        for use in task.uses:
            if use.op == "quantize" and scheme.on(task.arch).quantizer is None:
                continue
            try:
                called = use if use.op in OPS else replace(use, op=producer_from(str(use.op)))
                for work in rehearse(scheme, called, task.arch):
                    sources += kernels_of(work, task.arch)
            except Exception as error:
                return Found([], {}, f"{use.op}: {summary(error)}")
    return Found(sources, entries)


def kernels_of(work: Any, arch: str) -> Iterator[Source]:
    """Yields those in CUDA, and compiles those in Triton."""
    if isinstance(work, tuple) and backends.preference(arch)[0] == "cuda":
        yield from (Source(text, nvrtc.options_for(arch)) for text in (*cuda.sources(*work), cuda.clearing()))
        return
    from qgen.runtime.triton import backend, grouped, matmul, pairs

    if isinstance(work, tuple):
        backend.compile_for(*work)
    elif isinstance(work, Sort):
        for small in pairs.sorting(work):
            small.compile_for(arch)
    elif isinstance(work, Sum):
        pairs.adding(work, arch).compile_for(arch)
    else:
        assert isinstance(work, Product)
        if work.grouping:
            grouped.arranging(work).compile_for(arch)
        if hopper.refusal(work):
            matmul.compile_for(work)
        else:
            yield from (Source(text, nvrtc.options_for(arch, specific=True)) for text in hopper.sources(work))
