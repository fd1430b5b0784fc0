"""Draws performance.png from the files that `qgen bench --csv` wrote: `python docs/chart.py`."""

import csv
from collections import defaultdict
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qgen.bench.records import OURS

DATA = Path(__file__).with_name("benchmarks")
PANELS = {
    "Matmul, prepared weights, H200": ("rows", ["h200/prepared"]),
    "Attention, H200": ("sequences", ["h200/attention"]),
    "Quantizers and fused ops, H100": ("rows", ["h100/peers", "h100/fused", "h100/cache"]),
}
TICKS = (0.4, 0.6, 1, 1.5, 2, 3, 4)


def gains(path: Path) -> dict[str, dict[int, float]]:
    """The fastest peer's time over that of qgen's default, by case and number of rows."""
    found = defaultdict[str, dict[int, float]](dict)
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        times = {key[:-3]: float(cell) for key, cell in row.items() if key.endswith(" us") and cell}
        if peers := [name for name in times if not name.startswith(OURS)]:
            op = "" if row["op"] in ("matmul", "quantize", "decode") else f"{row['op']}, "
            star = " *" if all("bf16" in name for name in peers) and row["case"] != "bf16" else ""
            gain = min(times[name] for name in peers) / times[row["default"]]
            found[op + row["case"] + star][int(row["rows"])] = gain
    return found


def panel(axes: Axes, title: str, unit: str, cases: dict[str, dict[int, float]]) -> None:
    sizes = sorted({size for own in cases.values() for size in own})
    for number, size in enumerate(sizes):
        points = [(own[size], place) for place, own in enumerate(cases.values()) if size in own]
        colour = colormaps["viridis"](0.9 * number / (len(sizes) - 1))
        axes.scatter(*zip(*points, strict=True), 20, [colour], label=str(size), zorder=3)
    axes.set(xscale="log", xlim=(0.33, 4.6), title=title)
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS], fontsize=8)
    axes.set_yticks(range(len(cases)), list(cases), fontsize=8)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(title=unit, fontsize=8, title_fontsize=8, loc="upper left")


def draw(path: Path) -> None:
    figure = Figure(figsize=(14, 4.6), layout="constrained")
    for axes, (title, (unit, files)) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        panel(axes, title, unit, {k: v for each in files for k, v in gains(DATA / f"{each}.csv").items()})
    caption = "The fastest peer's time over qgen's. * The peers were timed on bf16 only."
    figure.supxlabel(caption, fontsize=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(DATA.with_name("performance.png"))
