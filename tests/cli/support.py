"""What the tests of `qgen build` share."""

from pathlib import Path

SPEC = Path("examples/my.yaml")


def contents(folder="qgen_schemes"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit(old, new):
    SPEC.write_text(SPEC.read_text().replace(old, new))
