"""The cache's limit."""

import os
import shutil
import time

import pytest
import torch

import qgen
from qgen.runtime.jit import cache, eviction
from tests.dsl.support import spec

MIB = 1 << 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("QGEN_CACHE_MAX_MB", "1")
    return tmp_path


def use(name, size=MIB // 5):
    cache.cached(key := cache.digest(str(name)), lambda: bytes(size))
    return cache.folder() / "kernels" / key


def aged(path, hours=48):
    os.utime(path, (then := time.time() - 3600 * hours, then))
    return path


def test_the_least_recently_used_go_first():
    paths = [aged(use(n), 10 - n) for n in range(4)]
    use(0)
    paths.append(use(4))
    assert [path.exists() for path in paths] == [True, False, True, True, True]


def test_it_stays_within_the_limit_and_seldom_lists_the_folder(folder, monkeypatch):
    trims, trim = [], eviction.trim
    monkeypatch.setattr(eviction, "trim", lambda *given: trims.append(given) or trim(*given))
    for n in range(150):
        use(n, MIB // 100)
        assert sum(path.stat().st_size for path in (folder / "kernels").iterdir()) <= MIB
    assert len(trims) < 25
    trims.clear()
    use(149)
    assert not trims


def test_the_default_is_bounded(folder, monkeypatch):
    monkeypatch.delenv("QGEN_CACHE_MAX_MB")
    (folder / "kernels").mkdir()
    with (huge := folder / "kernels" / cache.digest("huge")).open("wb") as file:
        file.truncate(1025 * MIB)  # sparse
    aged(huge)
    assert use(0).exists()
    assert not huge.exists()


def test_only_entries_and_abandoned_drafts_are_removed(folder):
    kept = ["notes", "kernels/mine", "tuning/gpu.json", "schemes/mine/a.py", "kernels/.tmp_is_used/a"]
    for name in [*kept, "kernels/.tmpabcd1234/a"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")
        aged(folder / name)
    aged(folder / "kernels/.tmpabcd1234")
    use(0, 2 * MIB)
    assert {path for path in folder.rglob("*") if path.is_file()} == {folder / name for name in kept}


@pytest.mark.parametrize("locks", [10**6, 0], ids=["its own lock", "one lock for all"])
def test_an_imported_package_stays_and_an_unused_one_goes(folder, locks, monkeypatch):
    monkeypatch.setattr(eviction, "MOST_LOCKS", locks)
    scheme = qgen.parse_spec(spec(f"store n: f32 = {locks + 4321}\nscale_rule = 2"))["s"]
    unused = shutil.copytree(scheme.folder, folder / "schemes" / f"qgen_scheme_{'0' * 24}")
    use(0, 2 * MIB)
    assert unused.exists() == (not locks)
    assert qgen.quantize(torch.full((1, 4), 6.0), scheme).codes.tolist() == [[3] * 4]


def test_a_cache_that_is_shipped_as_built_kernels_loses_nothing(folder, monkeypatch):
    monkeypatch.setenv("QGEN_KERNELS", str(folder))
    assert all(path.exists() for path in [use(n, MIB) for n in range(2)])


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_MAX_MB", "2GB")
    with pytest.raises(ValueError, match="QGEN_CACHE_MAX_MB must be"):
        use(0)
