"""Filling a folder with compiled kernels."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from qgen.aot import kernels, toolchain
from qgen.aot.calls import Use
from qgen.compiler.build import BuildError
from qgen.compiler.named import Named
from qgen.runtime.jit import cache, nvrtc
from qgen.verify import workers


class Built(NamedTuple):
    kernels: int
    new: int


def build(
    schemes: Sequence[Named],
    uses: Sequence[Use],
    archs: Sequence[str],
    folder: Path,
    jobs: int | None,
    advance: Callable[[str, float], None],
) -> Built:
    """Adds to what `folder` has. `advance` is told a label and a share of the work."""
    script = folder / "nvcc" / "build.ninja"  # every other file is named by a digest
    if script.exists() and not script.read_bytes().startswith(b"rule nvcc\n"):
        raise BuildError(f"{script} was not made by qgen build: move it, or choose another --out")
    tasks = [kernels.Task(each, tuple(uses), arch, folder.absolute()) for each in schemes for arch in archs]
    sources: dict[str, kernels.Source] = {}
    entries: dict[str, bytes] = {}
    failures = []
    for task, found in zip(tasks, workers.each(kernels.find, tasks, jobs), strict=True):
        label = f"{task.scheme.reference} for {task.arch}"
        if isinstance(found, kernels.Found):
            sources |= {nvrtc.built_key(*source): source for source in found.sources}
            entries |= found.entries
        else:
            failures.append(f"{label}: {found.last_words if isinstance(found, workers.Crash) else found}")
        advance(label, 0.5 / len(tasks))
    if failures:
        raise BuildError(
            "\n".join([f"{len(failures)} of {len(tasks)} builds failed; nothing was written", *failures])
        )
    new = [key for key, data in entries.items() if cache.read_entry(folder / key) != data]
    for key in new:
        cache.write_entry(folder / key, entries[key])
    compiled = sources and toolchain.compile_all(
        sources, folder, jobs, lambda: advance("CUDA", 0.5 / len(sources))
    )
    return Built(len(sources) + len(entries), len(new) + (compiled or 0))
