"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shutil

import pytest

import qgen
from qgen.cli import main
from qgen.runtime.kernels.gemm import tuning
from tests.manual import PAGES, ROOT, blocks


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "tutorial.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert (qgen.dequantize(names["q"]) if "q" in names else names["scale"]).isfinite().all()


def test_the_tuning_table_opens(tmp_path):
    (path := tmp_path / "table.json").write_text(*blocks("matmul.md", "json"))
    assert [entries[16].split_k for entries in tuning.read(path).values()] == [2]


def test_the_readmes_spec_builds():
    [text] = blocks("README.md", "qg")
    assert qgen.parse_spec(text)["my_nvfp4"].variants[0].names == ("codes", "global_scale", "scale")


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_page_of_schemes_is_current(capsys):
    assert main(["list", "--markdown"]) == 0
    stale = capsys.readouterr().out != PAGES["schemes.md"].read_text(encoding="utf-8")
    assert not stale, "run `qgen list --markdown > docs/schemes.md`"


def test_the_chart_reads_the_pages_tables(tmp_path):
    pytest.importorskip("matplotlib")
    chart = runpy.run_path(str(ROOT / "docs" / "chart.py"))
    table = """
| Case | Kernel | M=1 | M=2 | M=3 | M=4 | M=5 |
|---|---|--:|--:|--:|--:|--:|
| `a` | limit | 1 | 1 | 1 | 1 | 1 |
|  | **CUDA** | 2† | 2 | 2 | 2 | 2 |
|  | Triton | 3 | 3 | 3 | 3 | 3 |
|  | vLLM | 4 | 4 | 4 | 4 | 4 |
"""
    assert list(chart["cases"](table)) == [("a", [2] * 5, [[4] * 5])]
    chart["draw"](tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
