"""The kernel cache under races, damage and bad disks, and the switches that tell what it does."""

import errno
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qgen.runtime.jit import cache, nvrtc
from tests.processes import needs_compilers, output, python

SOURCE = 'extern "C" __global__ void k(float* x) { *x = 1; }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@needs_compilers
@pytest.mark.crosscompile
def test_processes_race_on_an_empty_cache_then_meet_a_damaged_one_and_none(folder):
    code = """
        import hashlib, os, torch, qgen
        from qgen.verify.compiling import Target, dry_run

        children = []
        while len(children) < OTHERS and (child := os.fork()):  # they share the imports, and start together
            children.append(child)
        first = len(children) == OTHERS
        x = torch.linspace(-1, 1, 96).view(2, 48)
        program = dry_run(qgen.scheme("fp8_group(size=48)"), "quantize", Target("cuda", "sm90")).programs()[0]
        codes = qgen.quantize(x, "fp8_group(size=48)").codes.view(torch.uint8).numpy().tobytes()
        os.write(1, hashlib.sha256(program.compile() + codes).hexdigest().encode() + b" ")
        assert not (first and any(os.waitpid(child, 0)[1] for child in children))
    """

    def race(count, place):
        digests = output(python(code.replace("OTHERS", str(count - 1)), QGEN_CACHE_DIR=str(place))).split()
        assert len(digests) == count
        return set(digests)

    digests = race(8, folder)
    entries = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert len(entries) == 6
    for path in entries:
        path.write_bytes(path.read_bytes()[:100])
    # Beneath a file nothing can be written, even by root.
    digests |= race(1, folder) | race(1, entries[0] / "cache")
    assert len(digests) == 1


def test_the_cache_keeps_what_was_made():
    assert [cache.cached("key", lambda made=made: made) for made in (b"first", b"second")] == [b"first"] * 2


@needs_compilers
def test_source_options_compiler_and_architecture_each_have_their_own_entry(folder, monkeypatch):
    def count(source=SOURCE, arch="sm90", specific=False):
        nvrtc.cubin(source, arch, "k", specific)
        return len(list((folder / "kernels").iterdir()))

    assert [count(), count(), count(SOURCE + " "), count(arch="sm80"), count(specific=True)] == [
        1,
        1,
        2,
        3,
        4,
    ]
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    assert count() == 5


def test_threads_never_see_part_of_an_entry(folder):
    def fetch(n):
        if n % 5 == 0:
            (folder / "kernels" / "key").unlink(missing_ok=True)
        return cache.cached("key", lambda: bytes([n % 256]) * 200_000)

    with ThreadPoolExecutor(16) as pool:
        assert all(data == data[:1] * 200_000 for data in pool.map(fetch, range(400)))


def test_a_kill_in_mid_write_leaves_no_entry():
    code = """
        import os, pathlib, signal
        from qgen.runtime.jit import cache

        def write_half(path, data):
            with open(path, "wb", buffering=0) as file:
                file.write(data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        pathlib.Path.write_bytes = write_half
        cache.cached("key", lambda: b"first" * 100)
    """
    (process := python(code)).communicate()
    assert process.returncode == -signal.SIGKILL
    assert cache.cached("key", lambda: b"second") == b"second"


def test_a_full_disk_is_done_without_and_left_clean(folder, monkeypatch):
    def full(path, data):
        path.write_text("a start")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert cache.cached("key", lambda: b"made") == b"made"
    assert list((folder / "kernels").iterdir()) == []


def test_one_switch_forbids_compiling_but_not_the_cache(monkeypatch):
    cache.cached("old", lambda: b"made")
    monkeypatch.setenv("QGEN_NO_COMPILE", "1")
    assert cache.cached("old", pytest.fail) == b"made"
    with pytest.raises(cache.NotCompiled, match="that kernel is neither"):
        cache.cached("new", pytest.fail, "that kernel")


def test_a_copy_of_a_cache_serves_as_built_kernels(folder, monkeypatch):
    cache.cached("key", lambda: b"made")
    monkeypatch.setenv("QGEN_KERNELS", f"/absent:{folder.rename(folder.with_name('copy'))}")
    assert cache.cached("key", pytest.fail) == b"made"


@needs_compilers
@pytest.mark.crosscompile
def test_tritons_kernels_survive_damage_to_both_caches_and_their_loss(folder, tmp_path):
    code = """
        import hashlib, qgen, triton
        from qgen.runtime.jit import triton_cache as compiler
        from qgen.verify.compiling import Target, dry_run

        made, binary = [], compiler.binary
        compiler.binary = lambda *given: made.append((given, binary(*given))) or made[-1][1]
        dry_run(qgen.scheme("int8_token"), "quantize", Target("triton", "sm90")).programs()[0].compile()
        [((source, arch, options, _), ours)] = made
        if COMPARE:
            own = triton.compile(source, compiler.target_of(arch), options)
            for part in ("kernel", "name", "metadata", "packed_metadata", "src"):
                assert getattr(ours, part) == getattr(own, part), part
        print(hashlib.sha256(ours.kernel).hexdigest())
    """

    def run(ours, tritons, compare=False):
        places = {"QGEN_CACHE_DIR": str(ours), "TRITON_CACHE_DIR": str(tritons)}
        return output(python(code.replace("COMPARE", str(compare)), **places))

    first = run(folder, tmp_path / "triton", compare=True)
    for path in (files := [path for path in tmp_path.rglob("*") if path.is_file()]):
        path.write_bytes(path.read_bytes()[:50])
    assert run(folder, tmp_path / "triton") == run(files[0] / "a", files[0] / "b") == first


@needs_compilers
def test_one_switch_logs_each_compile_and_each_choice():
    code = f"""
        import torch, qgen
        from qgen.runtime.jit import nvrtc

        for _ in range(2):
            qgen.quantize(torch.ones(2, 128), "fp8_token")
            nvrtc.cubin({SOURCE!r}, "sm90", "k")
    """
    assert python(code, QGEN_LOG="1").communicate()[1].splitlines() == [
        "qgen: torch.float32 to fp8_token [1, 2, 128] on cpu: the torch backend",
        "qgen: compiling k in CUDA for sm90",
    ]
