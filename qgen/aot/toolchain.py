"""Compiling CUDA files with nvcc under ninja, or with NVRTC where those are absent."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qgen.aot.kernels import Source
from qgen.compiler.build import BuildError
from qgen.runtime.jit import cache, nvrtc


def tools() -> tuple[str, str] | None:
    """ninja and nvcc, from the path, a toolkit or their wheels."""
    wheels = importlib.util.find_spec("nvidia")
    places = [os.environ.get("PATH", ""), sysconfig.get_path("scripts")]
    places += [f"{home}/bin" for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    places += [
        str(each)
        for root in (wheels and wheels.submodule_search_locations) or ()
        for each in Path(root).glob("*/bin")
    ]
    ninja, nvcc = (shutil.which(name, path=os.pathsep.join(places)) for name in ("ninja", "nvcc"))
    return (os.path.abspath(ninja), os.path.abspath(nvcc)) if ninja and nvcc else None


def compile_all(
    sources: Mapping[str, Source], folder: Path, jobs: int | None, advance: Callable[[], None]
) -> int:
    """Brings each key's entry in `folder` up to date, and returns how many it compiled."""
    missing = [key for key in sources if cache.read_entry(folder / key) is None]
    if found := tools():
        return _with_ninja(sources, missing, folder, *found, jobs, advance)
    if reason := nvrtc.unavailable():
        raise BuildError(f"there is no ninja with nvcc, and {reason}. Install qgen with its `ahead` extra.")

    def compile_one(key: str) -> None:
        cache.write_entry(folder / key, nvrtc.compile_source(*sources[key], "a kernel"))
        advance()

    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        return len(list(pool.map(compile_one, missing)))


def _with_ninja(
    sources: Mapping[str, Source],
    missing: list[str],
    folder: Path,
    ninja: str,
    nvcc: str,
    jobs: int | None,
    advance: Callable[[], None],
) -> int:
    """Files are named by their digests, so nothing from a spec reaches ninja's text."""
    work = folder / "nvcc"
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    command = f"{shlex.quote(nvcc).replace('$', '$$')} --cubin -w -DQG_TOOLKIT=0x{cache.digest(version)[:8]}"
    lines = ["rule nvcc", f"  command = {command} $options -o $out $in"]
    for key, (text, options) in sorted(sources.items()):
        if not (file := work / f"{key}.cu").is_file() or file.read_bytes() != text.encode():
            cache.write_atomically(file, text.encode())
        lines += [f"build {key}.cubin: nvcc {key}.cu", f"  options = {' '.join(options)}"]
    for key in missing:  # whatever damaged its entry may have damaged this too
        (work / f"{key}.cubin").unlink(missing_ok=True)
    cache.write_atomically(work / "build.ninja", "\n".join([*lines, ""]).encode())
    made, said = [], []
    words = [ninja, *(["-j", str(jobs)] if jobs else [])]
    environment = os.environ | {"NINJA_STATUS": "[made] "}
    with subprocess.Popen(
        words, cwd=work, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout or ():
            if match := re.match(r"\[made\] .* (\w+)\.cu$", line):
                made.append(match[1])
                advance()
            else:
                said.append(line)
    if run.returncode:
        raise BuildError(f"nvcc failed in {work}:\n{''.join(said[:30])}")
    for key in {*made, *missing}:
        cache.write_entry(folder / key, (work / f"{key}.cubin").read_bytes())
    return len(made)
