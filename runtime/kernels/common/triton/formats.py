"""Casts between fp32 and any format. `CAST` and `FORMAT` come from `format_config`."""

import triton
import triton.language as tl

from qgen.runtime.kernels.common.triton.arithmetic import (
    at_least,
    bits_of,
    by_instruction,
    from_bits,
    infinity,
    limited,
    maximum,
    minimum,
    negated,
    number_of_bits,
    round_even,
    with_sign_of,
)


@triton.jit
def saturated(v: tl.tensor, CAST: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if CAST.mirrored:
        held = limited(v, CAST.high, CONFIG)
    else:
        held = minimum(
            maximum(v, number_of_bits(CAST.low_bits), CONFIG), number_of_bits(CAST.high_bits), CONFIG
        )
    if CAST.keeps_infinity and CONFIG.ptx and CAST.mirrored and CAST.high >= 32768:
        held = tl.fma(v, number_of_bits(1), held)  # only an infinity is large enough to show
    elif CAST.keeps_infinity and CAST.mirrored:
        held = with_sign_of(tl.where(tl.abs(v) == infinity(), infinity(), tl.abs(held)), v)
    elif CAST.keeps_infinity:
        held = tl.where((tl.abs(v) if CAST.format.signed else v) == infinity(), v, held)
    return held


@triton.jit
def without_nan(v: tl.tensor, NOT_NAN: tl.constexpr) -> tl.tensor:
    if NOT_NAN:
        return v
    else:
        return tl.where(v == v, v, 0.0)


@triton.jit
def magic_for(size: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Adding this to `size` rounds it to the format's step, and leaves its code in the sum's low bits."""
    field = bits_of(tl.maximum(size, FORMAT.least_normal)) >> 23
    return from_bits(field * ((1 << 23) + (1 << FORMAT.mantissa)) + FORMAT.magic_offset)


@triton.jit
def magnitude_code(size: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.by_addition:
        return bits_of(size + magic_for(size, FORMAT)) & FORMAT.magnitudes
    else:
        odd = (bits_of(size) >> FORMAT.dropped) & 1 if FORMAT.mantissa > 0 else 1
        rounded = (bits_of(size) + ((1 << (FORMAT.dropped - 1)) - 1) + odd) >> FORMAT.dropped
        normal = rounded - ((127 - FORMAT.bias) << FORMAT.mantissa)
        small = bits_of(size + number_of_bits(FORMAT.grid_bits)) - FORMAT.grid_bits if FORMAT.zero else 0
        return tl.where(bits_of(size) < FORMAT.normal_from_bits, small, normal)


@triton.jit
def to_fp8(v: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """In whole words. Triton's own cast can leave half of one undefined, and ptxas then loses the rest."""
    if v.shape[2] < 4:
        return tl.inline_asm_elementwise(FORMAT.cast_one, "=r,f", [v], dtype=tl.int32, is_pure=True, pack=1)
    else:
        return four_at_a_time(v, tl.constexpr(FORMAT.cast_four))


@triton.jit
def four_at_a_time(v: tl.tensor, INSTRUCTIONS: tl.constexpr) -> tl.tensor:
    codes = tl.inline_asm_elementwise(INSTRUCTIONS, "=r,f,f,f,f", [v], dtype=tl.int8, is_pure=True, pack=4)
    return codes.to(tl.uint8, bitcast=True).to(tl.int32)


@triton.jit
def encode_float(v: tl.tensor, CAST: tl.constexpr, CONFIG: tl.constexpr, NOT_NAN: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = CAST.format
    if FORMAT.bits == 32:
        return tl.where(v == v, bits_of(v), 0x7FFFFFFF)
    elif CONFIG.ptx and FORMAT.native is not None and FORMAT.bits == 16:
        return saturated(v, CAST, CONFIG).to(FORMAT.native).to(tl.uint16, bitcast=True).to(tl.int32)
    elif CONFIG.fp8 and FORMAT.native is not None and not CAST.keeps_infinity:
        held = v if CAST.whole_range else saturated(v, CAST, CONFIG)  # the instruction saturates
        return to_fp8(held, FORMAT)
    else:
        held = saturated(without_nan(v, NOT_NAN or FORMAT.has_nan), CAST, CONFIG)
        code = magnitude_code(tl.abs(held), FORMAT)
        if CAST.keeps_infinity:
            code = tl.where(tl.abs(held) == infinity(), FORMAT.max_code + 1, code)
        if FORMAT.signed:
            sign = (bits_of(held) >> (32 - FORMAT.bits)) & (FORMAT.magnitudes + 1)
            code |= tl.where(code == 0, 0, sign) if FORMAT.specials == "fnuz" else sign
        if FORMAT.has_nan:
            code = tl.where(v == v, code, FORMAT.nan_code)
        return code


@triton.jit
def decode_float(code: tl.tensor, FORMAT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if FORMAT.exponent == 8 and FORMAT.bias == 127 and FORMAT.specials == "ieee" and FORMAT.signed:
        return from_bits(code << (32 - FORMAT.bits))
    elif FORMAT.exponent == 5 and FORMAT.native is not None:
        return (code << (16 - FORMAT.bits)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif CONFIG.fp8 and FORMAT.native is not None:
        return code.to(tl.int8).to(FORMAT.native, bitcast=True).to(tl.float32)
    else:
        magnitude = code & FORMAT.magnitudes
        if FORMAT.zero and FORMAT.signed:  # one signed shift moves the sign and the magnitude together
            kept = (FORMAT.magnitudes << FORMAT.dropped) - 0x80000000
            v = from_bits((code << (32 - FORMAT.bits) >> (8 - FORMAT.exponent)) & kept)
        elif FORMAT.zero:
            v = from_bits(magnitude << FORMAT.dropped)
        else:
            v = from_bits(tl.maximum((magnitude + (127 - FORMAT.bias)) << 23, 0x400000))
            if FORMAT.signed:
                v = with_sign_of(v, code << (32 - FORMAT.bits))
        for i in tl.static_range(len(FORMAT.rebias)):
            v *= FORMAT.rebias[i]
        if FORMAT.specials == "fnuz":
            v = tl.where(code == FORMAT.nan_code, number_of_bits(0x7FFFFFFF), v)
        elif FORMAT.has_nan:
            special = number_of_bits(0x7FFFFFFF)
            if FORMAT.specials == "ieee":
                special = tl.where(magnitude == FORMAT.max_code + 1, with_sign_of(infinity(), v), special)
            v = tl.where(magnitude > FORMAT.max_code, special, v)
        return v


@triton.jit
def biased(v: tl.tensor, CAST: tl.constexpr, CONFIG: tl.constexpr, NOT_NAN: tl.constexpr) -> tl.tensor:
    """A small integer sits in the low bits of this sum."""
    if CONFIG.ptx and CAST.low_bits == 0:  # this maximum drops NaN
        return tl.minimum(tl.maximum(v, 0.0), CAST.high) + 12582912.0
    else:
        return saturated(without_nan(v, NOT_NAN), CAST, CONFIG) + 12582912.0


@triton.jit
def to_int8(v: tl.tensor) -> tl.tensor:
    """To nearest even, saturating, and with 0 for NaN."""
    FOUR: tl.constexpr = """{ .reg .s32 a, b, c, d;
        cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
        cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c; }"""
    return four_at_a_time(v, FOUR)


@triton.jit
def encode_int(v: tl.tensor, CAST: tl.constexpr, CONFIG: tl.constexpr, NOT_NAN: tl.constexpr) -> tl.tensor:
    if CAST.format.bits > 16:
        return round_even(saturated(without_nan(v, NOT_NAN), CAST, CONFIG), CONFIG).to(tl.int32)
    elif CONFIG.ptx and CAST.format.bits == 8 and CAST.format.signed and CAST.whole_range and v.shape[2] >= 4:
        return to_int8(v)
    else:
        return bits_of(biased(v, CAST, CONFIG, NOT_NAN)) & ((1 << CAST.format.bits) - 1)


@triton.jit
def decode_int(code: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.bits > 16:
        return code.to(tl.float32)
    else:
        HALF: tl.constexpr = 1 << (FORMAT.bits - 1) if FORMAT.signed else 0
        return from_bits(code ^ (0x4B400000 + HALF)) - (12582912.0 + HALF)


@triton.jit
def look_up(index: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Entries are the bits of fp32 numbers, or small integers."""
    places = tl.arange(0, len(TABLE.entries))
    entries = tl.zeros_like(places)
    for i in tl.static_range(len(TABLE.entries)):
        entries = tl.where(places == i, TABLE.entries[i], entries)
    return tl.reshape(tl.gather(entries, tl.reshape(index, (index.numel,)), 0), index.shape)


@triton.jit
def encode_table(v: tl.tensor, CAST: tl.constexpr, CONFIG: tl.constexpr, NOT_NAN: tl.constexpr) -> tl.tensor:
    """A binary search. The rank is summed as a subnormal float, so a step is a comparison and an FMA."""
    FORMAT: tl.constexpr = CAST.format
    held = without_nan(v, NOT_NAN)
    if not CAST.whole_range:
        held = saturated(held, CAST, CONFIG)
    HALF: tl.constexpr = 1 << (FORMAT.bits - 1)
    upper = held > from_bits(tl.full((1, 1, 1), FORMAT.steps[0].entries[0], tl.int32))
    rank = tl.where(upper, HALF, 0)
    for step in tl.static_range(1, tl.constexpr(FORMAT.bits)):
        if step == 1:
            threshold = tl.where(upper, FORMAT.steps[1].entries[HALF], FORMAT.steps[1].entries[0])
        else:
            threshold = look_up(rank, FORMAT.steps[step])
        above = (held > from_bits(threshold)).to(tl.float32)
        rank = bits_of(tl.fma(above, number_of_bits(HALF >> step), from_bits(rank)))
    if FORMAT.nibbles is not None:
        rank = (tl.full((1, 1, 1), FORMAT.nibbles, tl.uint64) >> (4 * rank).to(tl.uint64)).to(tl.int32) & 15
    elif FORMAT.ranked is not None:
        rank = look_up(rank, FORMAT.ranked)
    return rank


@triton.jit
def encode(
    v: tl.tensor, CAST: tl.constexpr, CONFIG: tl.constexpr, NOT_NAN: tl.constexpr = False
) -> tl.tensor:
    if CAST.format.kind == "float":
        return encode_float(v, CAST, CONFIG, NOT_NAN)
    elif CAST.format.kind == "int":
        return encode_int(v, CAST, CONFIG, NOT_NAN)
    else:
        return encode_table(v, CAST, CONFIG, NOT_NAN)


@triton.jit
def decode(code: tl.tensor, FORMAT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    if FORMAT.kind == "float":
        return decode_float(code, FORMAT, CONFIG)
    elif FORMAT.kind == "int":
        return decode_int(code, FORMAT)
    else:
        return from_bits(look_up(code, FORMAT.values))


@triton.jit
def to_bf16(v: tl.tensor) -> tl.tensor:
    """As the high half of a pair, which is the fp32 number again."""
    return by_instruction(v, "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")


@triton.jit
def round_to(
    v: tl.tensor,
    CAST: tl.constexpr,
    CONFIG: tl.constexpr,
    NOT_NAN: tl.constexpr = False,
    ANY_ZERO: tl.constexpr = False,
) -> tl.tensor:
    FORMAT: tl.constexpr = CAST.format
    if FORMAT.kind == "float" and FORMAT.bits == 32:
        return v
    elif FORMAT.kind == "float" and FORMAT.by_addition and not FORMAT.has_nan and FORMAT.mantissa < 10:
        held = saturated(without_nan(v, NOT_NAN), CAST, CONFIG)
        # Lifted, a number's last bit weighs one step of the format, and is zero where there is a tie.
        LIFT: tl.constexpr = 1.0 * (1 << FORMAT.dropped)
        anchor = at_least(held, FORMAT.least_normal * (1.0 + 4.0 / LIFT), CONFIG)
        rounded = tl.fma(anchor, LIFT, negated(tl.fma(anchor, LIFT, negated(held))))  # the products are exact
        return rounded if ANY_ZERO else with_sign_of(rounded, held)
    elif CONFIG.ptx and FORMAT.kind == "float" and FORMAT.native == tl.bfloat16:
        return to_bf16(saturated(v, CAST, CONFIG))
    elif FORMAT.kind == "int" and FORMAT.bits <= 16:
        return biased(v, CAST, CONFIG, NOT_NAN) - 12582912.0
    else:
        return decode(encode(v, CAST, CONFIG, NOT_NAN), FORMAT, CONFIG)


@triton.jit
def narrow(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Rounded to the input's dtype as PyTorch does, overflowing to infinity."""
    FORMAT: tl.constexpr = CONFIG.dtype.format
    if FORMAT.bits == 32:
        return v
    elif CONFIG.ptx and FORMAT.native == tl.bfloat16:
        return to_bf16(v)
    elif CONFIG.ptx:
        return v.to(tl.float16).to(tl.float32)
    else:
        overflows = tl.abs(v) >= number_of_bits(CONFIG.dtype.high_bits + (1 << (FORMAT.dropped - 1)))
        return tl.where(overflows, with_sign_of(infinity(), v), round_to(v, CONFIG.dtype, CONFIG))
