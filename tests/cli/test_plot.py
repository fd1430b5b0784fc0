"""Which files `qgen eval --plot` replaces."""

import pytest

from qgen.cli import plot

pytest.importorskip("matplotlib")


@pytest.mark.parametrize("kind", plot.KINDS)
def test_a_chart_replaces_only_a_chart(folder, kind):
    path = folder / f"chart{kind}"
    plot.draw([("nf4", 4.5, 20.0)], "a model", "SQNR", False, path)
    plot.check(path)
    path.write_bytes(b"mine")
    with pytest.raises(ValueError, match="was not made by qgen eval"):
        plot.draw([("nf4", 4.5, 20.0)], "a model", "SQNR", False, path)
    assert path.read_bytes() == b"mine"
