"""Choosing the cheapest decoder for a prepared tensor's codes, and spelling it as C++ types."""

import functools
import math
from dataclasses import dataclass

from qgen.dsl.ir.cxx import instance
from qgen.dsl.ir.decoding import Decoding
from qgen.dsl.ir.formats import BF16, F16, FloatFormat, Format, IntFormat
from qgen.dsl.passes import fold
from qgen.runtime.core.prepared.codes import Codes, Floats, Integers
from qgen.runtime.core.prepared.layout import MOST_TABLE_ENTRIES, ChunkLayout, layout_of
from qgen.runtime.core.scheme import Variant
from qgen.runtime.kernels.common.cuda.traits import scheme_type
from qgen.runtime.kernels.gemm.method import E4M3, E5M2, INT8

LEAST_8_BIT_GROUP = 64
"""A smaller one is cheaper to decode than to apply to the sums."""
BF16_TOP = 100
"""Decoded weights stay below this power of two, which leaves room for their sums."""

WORK = {"IntegerPairs": 1, "FloatPairs": 1.45, "PairTable": 1.6, "ValueTable": 2}

Facts = dict[str, bool | int | float | str]


@dataclass(frozen=True)
class Decoder:
    declarations: str
    """They end in the type `Decoder`."""
    format: Format
    """What the tensor cores get."""
    table_bytes: int = 0
    work: float = 1
    """Roughly its instructions, over those of the cheapest."""


@functools.cache
def decoder(variant: Variant, beside: Format, shared_bytes: int = 0) -> Decoder | None:
    """For a's values in this format. Any layout has one for bf16 and fp16.

    A table of pairs may take a third of `shared_bytes`.
    """
    layout = layout_of(variant)
    if beside.bits == 8:
        if (found := _quads(layout, beside)) is None:
            return None
        kind, format, facts = found
        return Decoder(_spelled(variant, "QuadDecoder", f"{kind}<Facts>", facts), format)
    assert isinstance(beside, FloatFormat)
    kind, entries, facts = pairs(layout.codes, layout.decoding, layout.bits, beside, shared_bytes // 3 // 128)
    facts |= _range(layout, beside, facts)
    work = WORK[kind] + 0.08 * (int(facts["words"]).bit_count() - 1) * (1 + (layout.group <= 32))
    work += 0.2 * (8 % layout.bits > 0) + 0.15 * (facts.get("fused") is False and facts["scaled"] is True)
    kind = instance(kind, beside.name.upper(), "Facts")
    return Decoder(
        _spelled(variant, "PairDecoder", kind, facts, bool(entries)), beside, 128 * entries, max(1, work)
    )


def _differences(codes: Codes, decoding: Decoding) -> tuple[float, float] | None:
    """The least and the largest of integer codes less their zero point, if that is a small whole number."""
    offset = decoding.offset
    if not isinstance(codes, Integers) or decoding.shifts:
        return None
    if offset is None:
        return -codes.zero, codes.tables[0][-1]
    if not isinstance(offset, IntFormat) or codes.step != 1 or codes.zero % 1:
        return None
    least, most = -codes.zero - offset.max, codes.tables[0][-1] - offset.min
    return (least, most) if max(-least, most) <= 256 else None


def pairs(
    codes: Codes, decoding: Decoding, bits: int, format: FloatFormat, most_pairs: int
) -> tuple[str, int, Facts]:
    """The kind, its table's entries and its facts. `words` has a bit for each of a group's that is read."""
    is_bf16, tiny = format == BF16, format.bias - 1 + format.mantissa
    scaled, offsets = decoding.scale_bits > 0, decoding.offset is not None
    facts: Facts = {
        "bits": bits,
        "step": codes.step,
        "scaled": scaled,
        "words": int(scaled),
        "unit": 0,
    }
    if isinstance(codes, Integers):
        kind = "nearest" if _differences(codes, decoding) is None else "whole" if offsets else "constant"
        fused = is_bf16 and scaled and kind == "constant" and codes.zero in (0, *(1 << n for n in range(8)))
        counts_up = not is_bf16 and (kind == "nearest" or codes.zero % 1 == 0)
        facts |= {
            "zero": codes.zero,
            "zero_kind": f"Zero::{kind}",
            "fused": fused,
            "scaled": scaled or kind == "nearest",
        }
        facts["unit"] = tiny if fused else 0 if counts_up else tiny - format.bias
        facts["words"] = {"constant": scaled, "whole": scaled | 2, "nearest": 7}[kind] + 0
        return "IntegerPairs", 0, facts
    if isinstance(codes, Floats):
        # The scale does the raising in bf16. In fp16 it could not also cover a row's range.
        lift = format.bias * (not scaled) if is_bf16 else max(0, 16 - 2**codes.exponent) * scaled
        unit = tiny - format.mantissa + codes.mantissa - lift
        return "FloatPairs", 0, facts | {"mantissa": codes.mantissa, "raise": lift, "unit": unit}
    facts["tables"], choices = len(codes.tables), len(codes.tables) > 1
    if not (offsets or decoding.shifts) and (entries := len(codes.tables) << 2 * bits) <= min(
        most_pairs, MOST_TABLE_ENTRIES
    ):
        exact = all(fold.holds(format, value) for table in codes.tables for value in table)
        splits = not exact and decoding.scale_bits > format.mantissa + 1
        return (
            "PairTable",
            entries,
            facts | {"splits_scale": splits, "words": scaled | splits << 1 | choices << 1 + splits},
        )
    words = 0b11 * (1 | offsets << 2 | decoding.shifts << 4 | choices << 6)
    return "ValueTable", len(codes.tables) << bits, facts | {"scaled": True, "words": words}


def _range(layout: ChunkLayout, format: FloatFormat, facts: Facts) -> Facts:
    """The largest exponent that a lifted scale may have, and the most that a row is lifted by.

    fp16 always takes the top of its range. bf16 stays near the weights' own sizes, and has fp32's range.
    """
    unit, largest = int(facts["unit"]), math.ceil(math.log2(layout.codes.largest))
    if format == F16:
        return {"top": min(15, 15 + unit - largest), "most_lift": 100}
    return {"top": min(126, BF16_TOP + unit - largest), "most_lift": min(unit, 127)}


def _quads(layout: ChunkLayout, beside: Format) -> tuple[str, Format, Facts] | None:
    """Only where every value fits the tensor cores' format exactly."""
    codes, offsets = layout.codes, layout.decoding.offset is not None
    facts: Facts = {"bits": layout.bits, "offsets": offsets, "zero": 0.0}
    if layout.group < LEAST_8_BIT_GROUP:
        return None
    if isinstance(codes, Floats) and beside != INT8:
        for format in (E4M3, E5M2):
            lowest = format.mantissa - codes.mantissa
            unit = format.bias - 1 + format.mantissa - lowest
            if lowest >= 0 and codes.exponent <= format.exponent and codes.largest <= format.max * 2**unit:
                return "FloatsAsFp8", format, facts | {"lowest": lowest, "unit": unit}
    if (
        not isinstance(codes, Integers)
        or codes.zero % 1
        or (differences := _differences(codes, layout.decoding)) is None
    ):
        return None
    (least, most), facts["zero"] = differences, codes.zero
    centred = not offsets and 2 * codes.zero == 1 << layout.bits
    if beside == INT8 and (centred or (-128 <= least <= 0 <= most < 128 and most < 1 << layout.bits)):
        return "IntegersAsInt8", INT8, facts | {"centred": centred, "unit": (layout.bits - 8) * centred}
    if beside != INT8 and -16 <= least <= 0 <= most < min(17, 1 << layout.bits):
        return "IntegersAsE4M3", E4M3, facts | {"centred": centred, "unit": 9}
    return None


def _constant(name: str, value: bool | int | float | str) -> str:
    if isinstance(value, bool):
        value = str(value).lower()
    spelling = f"{value.hex()}f" if isinstance(value, float) else value
    return f"  static constexpr auto {name} = {spelling};\n"


def facts_type(name: str, facts: Facts, looked_up: Codes | None, more: str = "") -> str:
    table, members = "", "".join(_constant(*fact) for fact in facts.items())
    if looked_up:
        values = ", ".join(f"{value.hex()}f" for own in looked_up.tables for value in own)
        table = f"__device__ const float {name}_values[] = {{{values}}};\n"
        members += f"  static QG_FN float value(u32 i) {{ return {name}_values[i]; }}\n"
    return f"{table}struct {name} {{\n{members}{more}}};\n"


def _spelled(variant: Variant, decoder: str, kind: str, facts: Facts, looks_up: bool = False) -> str:
    own = facts_type("Facts", facts, layout_of(variant).codes if looks_up else None)
    return f"{_layout_type(variant)}\n{own}\nusing Decoder = {decoder}<Layout, {kind}, Facts>;"


def _layout_type(variant: Variant) -> str:
    layout = layout_of(variant)
    first = {run.slot: run for run in reversed(layout.runs)}
    places = {slot: run.at - run.low for slot, run in first.items()}
    runs = (
        instance(
            "Run", run.slot, run.word, run.at, places[run.slot] + run.low, run.width, run == first[run.slot]
        )
        for run in layout.runs
    )
    slots = instance(
        "SliceCodes", layout.bits, hex(sum(place << 4 * slot for slot, place in places.items())), *runs
    )
    streams = [
        instance("Stream", s.holders, s.size, *(instance("Plane", *p) for p in s.planes))
        for s in layout.streams
    ]
    number = {stream.holders: i for i, stream in enumerate(layout.streams)}
    held = {
        h.field: instance(
            "HeldField", number[h.holders], h.position, h.field.format.bits, h.columns, h.count, h.rows
        )
        for h in layout.held
    }
    types = dict(zip(("Codes", "OfLane", "OfQuad", "OfWarp"), streams, strict=True)) | {
        "SliceCodes": f"qg::{slots}",
        "Fields": instance("List", *(held.get(field, "AbsentField") for field in variant.fields)),
        "Scheme": scheme_type(variant),
    }
    usings = "".join(f"  using {name} = {each};\n" for name, each in types.items())
    return f"""struct Layout {{
  static constexpr int size = {layout.size}, group = {layout.group};
{usings}}};
"""
