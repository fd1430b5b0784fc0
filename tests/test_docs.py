"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

import qgen
from qgen.runtime.matmul import tuning

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "tutorial.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert (qgen.dequantize(names["q"]) if "q" in names else names["scale"]).isfinite().all()


def test_the_tuning_table_opens(tmp_path):
    (path := tmp_path / "table.json").write_text(*blocks("matmul.md", "json"))
    assert [entries[16].splits for entries in tuning.read(path).values()] == [2]


def test_the_readmes_spec_builds():
    [text] = blocks("README.md", "qg")
    assert qgen.parse_spec(text)["my_nvfp4"].variants[0].names == ("codes", "global_scale", "scale")


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
