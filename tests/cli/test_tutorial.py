"""The tutorial shows what its commands print."""

import re
import shlex
from pathlib import Path

import pytest

from tests.cli.conftest import ROOT

TEXT = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
SESSIONS = re.findall(r"```console\n\$ qgen (.*?)\n(.*?)```", TEXT, re.DOTALL)


def sessions(name):
    found = [(shlex.split(line), shown) for line, shown in SESSIONS if line.startswith(name)]
    assert found
    return found


def test_its_specs_are_the_examples():
    draft, mended = re.findall(r"```qg\n(.*?)```", TEXT, re.DOTALL)
    assert draft == Path("examples/fp5_draft.qg").read_text()
    assert mended.strip() in Path("examples/fp5.qg").read_text()


@pytest.mark.parametrize(("words", "shown"), sessions("verify"))
def test_verify(command, words, shown):
    """The lines on backends and targets depend on the machine."""
    out = command(*words, "--backend", "torch", "--arch", "none", status=int("fault:" in shown)).out
    assert out.partition("  ran on")[0] == shown.partition("  ran on")[0]


def test_eval(command, weights):
    """The bits of each scheme are the same on any model whose rows are whole blocks."""

    def sizes(table):
        return re.findall(r"^(\w+) +(\d\.\d)\d\d ", table, re.MULTILINE)

    [(words, shown)] = sessions("eval")
    assert sizes(command(*words[:-1], "model").out) == sizes(shown) != []


def test_build(command):
    [(words, shown)] = sessions("build")
    assert command(*words).out == shown


def test_python():
    [code] = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)
    names = {}
    exec(code, names)
    assert (names["q"].codes.shape, names["y"].shape) == ((8, 40), (8, 64))
