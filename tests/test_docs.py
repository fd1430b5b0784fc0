"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shutil

import pytest
import torch

import qgen
from qgen.bench import records
from qgen.bench.measure import Result
from qgen.cli import main
from qgen.runtime.kernels.gemm import tuning
from tests.manual import PAGES, ROOT, blocks
from tests.support import assert_same_parts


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


def test_the_readmes_spec_is_the_example():
    [text] = blocks("README.md", "qg")
    x, schemes = torch.randn(4, 64), (qgen.parse_spec(text), qgen.load_spec(ROOT / "examples" / "fp5.qg"))
    assert_same_parts(*(qgen.quantize(x, each["fp5"]) for each in schemes))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("path", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links(path):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", path.read_text(encoding="utf-8")):
        assert (target := path.parent / file if file else path).exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_have_the_options_shown(page, capsys):
    text = re.sub(r"\n {8,}", " ", PAGES[page].read_text(encoding="utf-8"))
    for command, words in re.findall(r"(?:^    |\$ |`|bin/)qgen ([a-z]+)([^`\n]*)", text, re.MULTILINE):
        assert main([command, "--help"]) == 0
        assert set(re.findall(r"--[a-z-]+", words)) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


def test_the_page_of_schemes_is_current(capsys):
    assert main(["list", "--markdown"]) == 0
    stale = capsys.readouterr().out != PAGES["schemes.md"].read_text(encoding="utf-8")
    assert not stale, "run `qgen list --markdown > docs/schemes.md`"


def test_the_chart_reads_what_bench_writes(tmp_path):
    pytest.importorskip("matplotlib")
    chart, path = runpy.run_path(str(ROOT / "docs" / "chart.py")), tmp_path / "times.csv"
    results = [
        Result("a, b", "quantize", (1, 8), 0, 1.0, {"cuda": 2.0, "triton": 1.0, "vLLM": 6.0, "sglang": 4.0}),
        Result("c", "matmul", (16, 8), 0, None, {"cuda": 8.0, "triton": 4.0, "bf16": 2.0}, default="triton"),
    ]
    with path.open("w") as file:
        records.write(file, "a GPU", map(records.of_result, results))
    assert chart["gains"](path) == {"a, b": {1: 2}, "c *": {16: 0.5}}
    chart["draw"](tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
