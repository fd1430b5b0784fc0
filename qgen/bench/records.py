"""Results as the rows of a CSV file."""

import csv
from collections.abc import Iterable, Mapping
from typing import IO, Any

from qgen.bench.measure import Result
from qgen.bench.overheads import Overheads

OURS = ("cuda", "triton", "qgen")
"""How the names of qgen's own contenders start."""


def default_of(result: Result) -> str:
    """The contender that runs when no backend is named."""
    return next(name for name in (result.default, *OURS) if name in result.microseconds)  # type: ignore[return-value]


def of_result(result: Result) -> dict[str, Any]:
    (rows, columns), limit, times = result.shape, result.limit, result.microseconds
    return {
        **{"case": result.case, "op": result.op, "rows": rows, "columns": columns},
        **{"default": default_of(result), "limit": limit},
        **{f"{name} us": time for name, time in times.items()},
        **{f"{name} share": round(100 * limit / times[name]) for name in OURS if limit and name in times},
        **{f"{name} error": error for name, error in result.errors.items()},
        **{f"{name} MB": size / 1e6 for name, size in result.temporary_bytes.items()},
    }


def of_overheads(cost: Overheads) -> dict[str, Any]:
    own = {
        "case": cost.case,
        "first call s": cost.first_call_seconds,
        "temporary bytes": cost.temporary_bytes,
    }
    return own | {f"{name} host us": time for name, time in cost.host_microseconds.items()}


def write(file: IO[str], device: str, records: Iterable[Mapping[str, Any]]) -> None:
    rows = [{"device": device} | {key: _short(value) for key, value in each.items()} for each in records]
    writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def _short(value: Any) -> Any:
    return f"{float(f'{value:.4g}'):.10g}" if isinstance(value, float) else value
