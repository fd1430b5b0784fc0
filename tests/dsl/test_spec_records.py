"""Where a record's bits go."""

import pytest

from tests.dsl.support import branch, builtin, refusal, spec


def record_spec(statement, dtype="uint4", granularity="group(8)"):
    return spec(f"store scale: f16 = amax; store whole: f32 per row = amax\n{statement}", dtype, granularity)


def packed(record, **values):
    bits = 0
    for piece in record.pieces:
        for value, position in zip(values[piece.source], piece.positions, strict=True):
            bits |= (value >> piece.low) % (1 << piece.width) << position
    return bits.to_bytes(record.size, "little").hex(" ")


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ("codes", "10 32 54 76"),
        ("scale, codes(order=halves)", "cd ab 40 51 62 73"),
        ("codes(order=halves(4))", "20 31 64 75"),
        ("codes(order=(0, 2, 4, 6, 1, 3, 5, 7))", "20 64 31 75"),
        ("codes(order=(1, 0)), pad(2), scale", "01 23 45 67 00 00 cd ab"),
        ("codes(bits=0), codes(bits=1..3)", "aa 40 22 6d"),
        ("codes(at=4 * (7 - i)), scale(bits=8..15), scale(bits=0..7)", "67 45 23 01 ab cd"),
        ("codes(at=where(i < 4, 4 * i, 8 + 4 * i))", "10 32 00 54 76"),
    ],
)
def test_placement(items, expected):
    record = branch(record_spec(f"record = {items}")).record
    assert packed(record, codes=range(8), scale=[0xABCD]) == expected


def test_span():
    assert branch(record_spec("record per group(16) = scale, codes")).record.pieces[0].positions == (0, 16)
    assert branch(record_spec("record per group(8) = codes", "int3", "row")).record.size == 3
    assert branch(record_spec("record per group(8) = codes", "int3", "group(4)")).record.span == 8
    assert builtin("gguf_q4_k").record.span == 256


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q8_0", "mxfp4", "iq4_nl", "q4_k", "q6_k"])
def test_gguf_sizes(name):
    gguf = pytest.importorskip("gguf")
    record = builtin(f"gguf_{name}").record
    assert (record.span, record.size) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    assert sum(piece.width * len(piece.positions) for piece in record.pieces) == 8 * record.size


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("record = scale", "lacks the codes"),
        ("record = codes, scal", "did you mean scale?"),
        ("record = codes, 4", "cannot go in a record"),
        ("record = codes, whole", "whole is per row"),
        ("record = codes, codes", "bit 0 of codes is placed twice"),
        ("record = codes(bits=0..2)", "bit 3 of codes has no place"),
        ("record = codes(bits=0..4)", "cannot be 4"),
        ("record = scale, codes(at=4 * i)", "codes[0] overlaps scale[0] at bit 0"),
        ("record = codes(at=4 * i - 4)", "-4 for i = 0"),
        ("record = codes(at=8 // i)", "divides by zero"),
        ("record = codes(at=4 * j)", "the index i"),
        ("record = codes(at=4 * i, order=halves)", "keep one"),
        ("record = codes(order=(0, 2))", "not a permutation"),
        ("record = codes(order=(0, 2, 1))", "runs of 3 do not divide"),
        ("record = codes(order=halves(3))", "no halves"),
        ("record = codes, flag; store flag: uint1 = 1", "33 bits"),
        ("record per group(4) = codes, scale", "does not divide"),
        ("record per group(12) = codes", "straddles group(8)"),
        ("record per row = codes", "cannot span a row"),
    ],
)
def test_bad_records(statement, message):
    error = refusal(record_spec(statement))
    assert message in str(error)
    assert error.line == 4


def test_a_record_needs_blocks_one_row_high():
    assert (
        "along one row" in refusal(spec("scale_rule = amax; record = codes", "int8", "block(2, 2)")).message
    )
