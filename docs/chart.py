"""Draws performance.png from the tables of performance.md: `python docs/chart.py`."""

import re
from collections.abc import Iterator
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

PAGE = Path(__file__).with_name("performance.md")
NOT_PEERS = ("limit", "CUDA", "Triton", "bf16")


def cases(page: str) -> Iterator[tuple[str, list[float], list[list[float]]]]:
    """Each case's name, qgen's times and its peers', from the tables that have a column of kernels."""
    for table in re.findall(r"^\|.* Kernel \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE):
        name, found = "", []
        for line in table.splitlines():
            cells = [cell.strip() for cell in re.sub("[`†]", "", line).split("|")[1:-1]]
            name, kernel, times = cells[0] or name, cells[-6], [float(cell) for cell in cells[-5:]]
            if kernel.startswith("**"):
                found.append((name, times, list[list[float]]()))
            elif not kernel.startswith(NOT_PEERS):
                found[-1][2].append(times)
        yield from (case for case in found if case[2])


def draw(path: Path) -> None:
    found = list(cases(PAGE.read_text(encoding="utf-8")))
    names = list(dict.fromkeys(name for name, _, _ in found))
    figure = Figure(figsize=(8, 6.5))
    axes = figure.subplots()
    for size, label in enumerate(["1", "64 (16)", "512 (128)", "4096 (1024)", "32768 (4096)"]):
        gains = [min(peer[size] for peer in peers) / ours[size] for _, ours, peers in found]
        places = [names.index(name) + (size - 2) / 12 for name, _, _ in found]
        axes.scatter(gains, places, 22, [colormaps["viridis"](size / 4.4)], label=label, zorder=3)
    ticks = [0.9, 1, 1.5, 2, 3, 4]
    axes.set(xscale="log", xlabel="the fastest peer's time over qgen's, on an H100")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(title="M (in matmul)", loc="lower right")
    figure.savefig(path, dpi=120, bbox_inches="tight")


if __name__ == "__main__":
    draw(PAGE.with_suffix(".png"))
