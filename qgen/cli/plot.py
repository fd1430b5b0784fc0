"""The chart of `qgen eval`."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from qgen.extras import extra
from qgen.runtime.jit.cache import write_atomically

Point = tuple[str, float, float]
"""A scheme's name, its bits per value, and its figure."""
KINDS = (".png", ".svg", ".pdf")
CREATOR = "Drawn by qgen eval"
"""In the file's metadata, which all three kinds keep as plain text."""


def check(path: Path) -> None:
    extra("matplotlib", "plot")
    if path.suffix.lower() not in KINDS or not path.parent.is_dir():
        raise ValueError(f"cannot plot to {path}: name a {' or '.join(KINDS)} file in a folder that exists")
    if path.is_symlink() or (
        path.exists() and not (path.is_file() and CREATOR.encode() in path.read_bytes())
    ):
        raise ValueError(f"{path} was not made by qgen eval: move it, or give --plot another name")


def draw(
    points: list[Point],
    title: str,
    measure: str,
    logarithmic: bool,
    path: Path,
    nearest: Sequence[float] = (),
) -> None:
    """Points without a finite place are left out. Labels move apart, with a line to their points.

    With `nearest`, the points are of calibrated rounding, and each has that figure beside it.
    """
    shown = [point for point in points if math.isfinite(point[2]) and (point[2] > 0 or not logarithmic)]
    figure = extra("matplotlib.figure", "plot").Figure(figsize=(8, 5.5))
    axes = figure.subplots()
    axes.set(xlabel="bits per value", ylabel=measure, yscale="log" if logarithmic else "linear")
    axes.set_title(title, parse_math=False)
    axes.scatter([x for _, x, _ in shown], [y for _, _, y in shown], zorder=3, label="calibrated")
    if nearest:
        bits = [x for _, x, _ in points]
        axes.vlines(bits, [y for _, _, y in points], nearest, "0.8", linewidth=0.8)
        axes.scatter(bits, nearest, facecolors="white", edgecolors="0.5", zorder=2, label="to nearest")
        axes.legend(title="rounding")
    axes.margins(0.08, 0.16), axes.grid(alpha=0.3)
    low, high = axes.get_xlim()
    axes.set_xlim(low, high + (high - low) * 0.25), axes.get_ylim()
    placed: list[tuple[float, float]] = []
    for name, x, y in sorted(shown, key=lambda point: point[2]):
        across, up = axes.transData.transform((x, y)) * 72 / figure.dpi
        height = max([up, *(other + 10 for beside, other in placed if abs(beside - across) < 110)])
        placed.append((across, height))
        line = {"arrowstyle": "-", "color": "0.7", "linewidth": 0.6, "relpos": (0, 0.5)}
        style = {
            "textcoords": "offset points",
            "va": "center",
            "fontsize": 8,
            "arrowprops": line,
            "parse_math": False,
        }
        axes.annotate(name, (x, y), (22, height - up), **style)
    image, kind = io.BytesIO(), path.suffix.lower()[1:]
    figure.savefig(image, format=kind, dpi=130, bbox_inches="tight", metadata={"Creator": CREATOR})
    check(path)  # again, as the measuring may have taken hours
    write_atomically(path, image.getvalue())
