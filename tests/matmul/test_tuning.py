"""The saved tables of launch shapes."""

import json
import pkgutil
from dataclasses import replace

import pytest
import torch

import qgen
from qgen.bench.matmuls import problem_of
from qgen.cli import main
from qgen.runtime.kernels.gemm import tuning
from qgen.runtime.kernels.gemm.cuda import mixed_input
from qgen.runtime.kernels.gemm.problem import GemmConfig
from qgen.runtime.ops import launchers
from tests.matmul.support import assert_matmul, check, on_hopper, operand
from tests.processes import output, python
from tests.support import DEVICE

FORMAT_1 = """{"format": 1, "products": {"int8_token x int8_token, N=40, K=256": {
    "2": {"rows": 16, "columns": 16, "depth": 32, "warps": 4, "stages": 2, "swapped": true, "splits": 3},
    "200": {"rows": 32, "columns": 64, "depth": 64, "warps": 4, "stages": 2, "swapped": false, "splits": 1}
}}}"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    (tmp_path / "tuning").mkdir()
    launchers.forget()
    yield tuning.path_of(DEVICE)
    launchers.forget()


def launched(monkeypatch, home):
    """The configs that calls take from the table."""
    impl, used = pkgutil.resolve_name(home), []
    bind = impl.bind

    def noting(problem, config=None):
        launcher = bind(problem, config)
        return lambda sizes: used.append(config) or launcher(sizes)

    monkeypatch.setitem(vars(impl), "bind", noting)
    return used


def test_a_saved_table_is_used_by_nearest_rows(path, monkeypatch):
    pytest.importorskip("triton")
    path.write_text(FORMAT_1)
    used = launched(monkeypatch, "qgen.runtime.kernels.gemm.triton.impl")
    for rows in (1, 19, 21):
        check(operand("int8_token", rows, 256), operand("int8_token", 40, 256), "triton", 2e-7)
    assert [config.block_m for config in used] == [16, 16, 32]


@on_hopper
@pytest.mark.parametrize("known", [True, False])
def test_a_cuda_entry_is_used_if_there_is_such_a_kernel(path, monkeypatch, known):
    a, b = operand(torch.float16, 3, 256), operand("nf4", 40, 256)
    config = replace(mixed_input.MixedInput().tunable[-1], split_k=2, **({} if known else {"block_k": 32}))
    tuning.save(path, problem_of(a, b)[0].key, 4, config)
    used = launched(monkeypatch, "qgen.runtime.kernels.gemm.cuda.mixed_input:impl")
    assert_matmul(qgen.matmul(a, b, backend="cuda", arch="sm90"), a, b, 6e-4)
    assert (used == [config]) == known


def test_saving_keeps_what_was_there(path):
    path.write_text(FORMAT_1)
    before, tiles = tuning.read(path), GemmConfig(64, 64, 64, 4, 3, False)
    tuning.save(path, "other", 7, tiles)
    assert tuning.read(path) == before | {"other": {7: tiles}} and len(before) == 1
    assert json.loads(path.read_text())["format"] == 2
    assert before["int8_token x int8_token, N=40, K=256"][2] == GemmConfig(16, 16, 32, 4, 2, True, split_k=3)


@pytest.mark.parametrize(
    "text",
    ["", "[]", FORMAT_1[:80], FORMAT_1.replace('"format": 1', '"format": 3'), FORMAT_1.replace("16", "17")],
)
def test_a_bad_table_warns_and_is_not_overwritten(path, text):
    path.write_text(text)
    with pytest.warns(UserWarning, match="default configs"):
        assert tuning.tuned(problem_of(torch.ones(1, 8, device=DEVICE), operand("mxfp4", 4, 8))[0]) == {}
    with pytest.raises(ValueError, match="mend it or remove it"):
        tuning.save(path, "other", 1, GemmConfig(64, 64, 64, 4, 3, False))
    assert path.read_text() == text


@pytest.mark.gpu
def test_the_command(path, capsys):
    assert main(["tune", "int8_token", "int8_token", "--weights", "256,512", "--rows", "600"]) == 0
    assert str(path) in capsys.readouterr().out
    assert list(json.loads(path.read_text())["products"]["int8_token x int8_token, N=256, K=512"]) == ["600"]
    check(
        qgen.quantize(operand(torch.bfloat16, 9, 512), "int8_token"),
        operand("int8_token", 256, 512),
        None,
        2e-7,
    )


def test_processes_and_threads_that_save_at_once_lose_nothing(path):
    code = f"""
        import pathlib
        from concurrent.futures import ThreadPoolExecutor
        from qgen.runtime.kernels.gemm import tuning

        def save(rows):
            tuning.save(pathlib.Path({str(path)!r}), "key", rows, tuning.GemmConfig(16, 16, 32, 4, 2, False))

        list(ThreadPoolExecutor(4).map(save, range(FIRST, 61, 2)))
    """
    for process in [python(code.replace("FIRST", first)) for first in "12"]:
        output(process)
    assert sorted(json.loads(path.read_text())["products"]["key"], key=int) == list(map(str, range(1, 61)))
