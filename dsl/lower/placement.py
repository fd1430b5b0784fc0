"""Works out where each bit of a record goes."""

from collections.abc import Sequence

from qgen.dsl import limits
from qgen.dsl.errors import SpecError, beyond_limit, unknown
from qgen.dsl.ir.expressions import Expr, Items, Operation, arguments, head, walk
from qgen.dsl.ir.formats import Cast, TableFormat
from qgen.dsl.ir.levels import ALL, Level
from qgen.dsl.ir.model import Layout, Store, Variant
from qgen.dsl.ir.records import CODES, TRITS_IN_A_BYTE, Piece, Record
from qgen.dsl.sema.integers import integer, integer_in


def place(variant: Variant, casts: Sequence[Cast], levels: Sequence[Level]) -> Record | None:
    layout, code_bits = variant.record, casts[0].format.bits
    if layout is None:
        _check_dense(variant, code_bits)
        return None
    stores = {store.name: store for store in variant.stores}
    for item in layout.items:
        if head(item) not in (*stores, CODES, "pad", "raw"):
            hint = "a record holds codes, stored fields, pad(bytes) and raw(bytes)"
            if not head(item):
                raise SpecError("this cannot go in a record", item.at, hint)
            raise unknown("field", head(item), item.at, (*stores, CODES, "pad", "raw"), hint)
    held = {head(item): stores[head(item)] for item in layout.items if head(item) in stores}
    span = _span(layout, variant.block, list(held.values()), levels)
    sources = {CODES: (code_bits, span)}
    sources |= {name: (store.format.bits, span // store.level.columns) for name, store in held.items()}
    placer = _Placer(sources, all(map(_is_ternary, casts)) and not variant.codebook)
    for item in layout.items:
        if placer.raw:
            raise SpecError("nothing can follow a record's raw bytes", item.at, "put raw(bytes) last")
        placer.add(item)
    placer.check_complete(layout)
    return Record(span, placer.end // 8, tuple(placer.pieces), placer.raw)


def _is_ternary(cast: Cast) -> bool:
    """Whether it gives only the codes 0, 1 and 2."""
    format = cast.format
    is_used = (
        len(format.values) > 3
        if isinstance(format, TableFormat)
        else cast.low <= format.value(3) <= cast.high
    )
    return format.bits == 2 and not is_used


def _check_dense(variant: Variant, bits: int) -> None:
    width = variant.block.columns
    if width != 1 and width * bits % 8:
        message = f"{width} codes of {bits} bits do not fill whole bytes"
        raise SpecError(
            message, variant.dtype.at, "change the block's width, or add a record that spans several"
        )


def _is_group(level: Level) -> bool:
    return level.matrices == level.rows == 1 and level.columns != ALL


def _span(layout: Layout, block: Level, held: list[Store], levels: Sequence[Level]) -> int:
    at = layout.at
    if not block.matrices == block.rows == 1:
        raise SpecError(f"a record runs along one row, and a {block} does not", at, "use group(n) or row")
    for store in held:
        if not _is_group(store.level):
            message = f"{store.name} is per {store.level}, so it cannot repeat with the record"
            raise SpecError(message, at, "leave it out, and it is stored on its own")
    level = layout.span or max(
        (store.level for store in held), key=lambda level: level.columns, default=block
    )
    if not _is_group(level):
        raise SpecError(f"a record cannot span a {level}", at, "write record per group(n)")
    span = level.columns
    if span > limits.RECORD_SPAN:
        raise beyond_limit("too many elements in a record", limits.RECORD_SPAN, at, "use a smaller group")
    for store in held:
        if span % store.level.columns:
            message = f"{store.name} is per {store.level}, which does not divide the record's {level}"
            raise SpecError(message, at, "widen the record, or leave the field out")
    for other in levels:
        if other.columns != ALL and span % other.columns and other.columns % span:
            raise SpecError(f"the record's {level} straddles {other}", at, "one must divide the other")
    return span


class _Placer:
    def __init__(self, sources: dict[str, tuple[int, int]], is_ternary: bool) -> None:
        self.is_ternary = is_ternary
        self.sources = sources
        """The width of each source's values, and how many a record has."""
        self.pieces: list[Piece] = []
        self.end = self.raw = 0
        self._placed: dict[str, set[int]] = {source: set() for source in sources}
        self._owners: dict[int, str] = {}
        self._terms = 0

    def add(self, item: Expr) -> None:
        if head(item) in ("pad", "raw") and head(item) not in self.sources:
            size = arguments(item, ("bytes",), required=1)["bytes"]
            count = integer_in(size, 1, limits.RECORD_BYTES, "the padding")
            self.end, self.raw = self.end + 8 * count, count * (head(item) == "raw")
        else:
            self._add_piece(item, head(item))
        self._check_size(self.end, item)

    def _add_piece(self, item: Expr, source: str) -> None:
        given = arguments(item, ("bits", "order", "at", "base"))
        bits, count = self.sources[source]
        base = integer_in(given["base"], 2, 3, "the base") if "base" in given else 2
        if base == 3 and (source != CODES or "bits" in given or not self.is_ternary):
            hint = "use a dtype such as table(-1, 0, 1), or uint2 with qmax = 2"
            raise SpecError("base 3 is for whole codes that are only ever 0, 1 or 2", item.at, hint)
        plane = _plane(given["bits"], source, bits) if "bits" in given else range(bits)
        if twice := self._placed[source].intersection(plane):
            hint = "bits=LOW..HIGH includes both ends"
            raise SpecError(f"bit {min(twice)} of {source} is placed twice", item.at, hint)
        self._placed[source].update(plane)
        if "at" in given and "order" in given:
            raise SpecError("at already decides the order", given["order"].at, "keep one of them")
        start, step = (-(-self.end // 8) * TRITS_IN_A_BYTE, 1) if base == 3 else (self.end, len(plane))
        if "at" in given:
            positions = self._positions(given["at"], count)
        else:
            slots = _slots(given["order"], count) if "order" in given else range(count)
            positions = [start + slot * step for slot in slots]
        self.pieces.append(piece := Piece(source, plane.start, len(plane), tuple(positions), base))
        taken = [(f"{source}[{i}]", range(at, at + len(plane))) for i, at in enumerate(positions)]
        if base == 3:
            if len(set(positions)) < count:
                raise SpecError("two codes have one place", item.at, "at= counts five digits for each byte")
            taken = [(source, range(8 * piece.bytes.start, 8 * piece.bytes.stop))]
        for what, places in taken:
            for bit in places:
                if bit in self._owners:
                    message = f"{what} overlaps {self._owners[bit]} at bit {bit} of the record"
                    raise SpecError(message, item.at, "at= counts bits from the start of the record")
                self._owners[bit] = what
            self.end = max(self.end, places.stop)

    def _positions(self, expr: Expr, count: int) -> list[int]:
        self._terms += count * sum(1 for _ in walk(expr))
        if self._terms > limits.PLACEMENT:
            raise beyond_limit(
                "too many terms to place this record", limits.PLACEMENT, expr.at, "simplify it"
            )
        positions = [integer(expr, index) for index in range(count)]
        if min(positions) < 0:
            message = f"this is {min(positions)} for i = {positions.index(min(positions))}"
            raise SpecError(message, expr.at, "at= counts bits from the start of the record")
        self._check_size(max(positions), expr)
        return positions

    def _check_size(self, bits: int, expr: Expr) -> None:
        if bits > 8 * limits.RECORD_BYTES:
            raise beyond_limit("too many bytes in a record", limits.RECORD_BYTES, expr.at, "shorten it")

    def check_complete(self, layout: Layout) -> None:
        for source, (bits, _) in self.sources.items():
            if not self._placed[source]:
                raise SpecError(f"this record lacks the {source}", layout.at, f"add {source} to it")
            if missing := set(range(bits)) - self._placed[source]:
                hint = f"add {source}(bits={min(missing)}..{max(missing)})"
                raise SpecError(f"bit {min(missing)} of {source} has no place", layout.at, hint)
        if self.end % 8:
            hint = "span more blocks with record per group(n), or widen a field"
            raise SpecError(f"this record has {self.end} bits, which is not whole bytes", layout.at, hint)


def _plane(expr: Expr, source: str, bits: int) -> range:
    first, last = expr.operands if isinstance(expr, Operation) and expr.operator == ".." else (expr, expr)
    low = integer_in(first, 0, bits - 1, f"a bit of {source}")
    return range(low, integer_in(last, low, bits - 1, f"the last bit of {source}") + 1)


def _slots(order: Expr, count: int) -> list[int]:
    """Each value's rank among the places, given the order in which a run of values fills them."""
    if isinstance(order, Items):
        filling = [integer(item) for item in order.items]
        if sorted(filling) != list(range(len(filling))):
            raise SpecError(
                "this order is not a permutation", order.at, f"list each of 0 to {len(filling) - 1} once"
            )
    elif head(order) == "halves":
        given = arguments(order, ("run",))
        run = integer_in(given["run"], 2, limits.RECORD_SPAN, "a run") if given else count
        if run % 2:
            raise SpecError(f"a run of {run} has no halves", order.at, "use an even run")
        filling = [slot // 2 + slot % 2 * (run // 2) for slot in range(run)]
    else:
        raise SpecError(
            "expected an order", order.at, "use halves, halves(run) or a list such as (0, 2, 1, 3)"
        )
    run = len(filling)
    if count % run:
        raise SpecError(
            f"runs of {run} do not divide the record's {count} values", order.at, "change the run"
        )
    rank = {value: slot for slot, value in enumerate(filling)}
    return [index - index % run + rank[index % run] for index in range(count)]
