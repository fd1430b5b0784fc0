"""The spec language's operations, where Triton's own do not mean exactly the same.

`CONFIG.ptx` allows NVIDIA's instructions. The other way to each result serves AMD and the interpreter.
"""

import triton
import triton.language as tl


@triton.jit
def bits_of(v: tl.tensor) -> tl.tensor:
    return v.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def number(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full((1, 1, 1), VALUE, tl.float32)


@triton.jit
def number_of_bits(BITS: tl.constexpr) -> tl.tensor:
    """For the constants that a literal would spoil: -0, subnormals, infinities and NaN."""
    return from_bits(tl.full((1, 1, 1), BITS - (BITS >> 31 << 32), tl.int32))


@triton.jit
def turn(i: tl.tensor, START: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    product = (tl.zeros((1, 1, 1), tl.int32) + i).to(tl.float64) * tl.full((1, 1, 1), STEP, tl.float64)
    return (tl.full((1, 1, 1), START, tl.float64) + product).to(tl.float32)


@triton.jit
def infinity() -> tl.tensor:
    return number_of_bits(0x7F800000)


@triton.jit
def negated(v: tl.tensor) -> tl.tensor:
    return from_bits(bits_of(v) ^ -0x80000000)


@triton.jit
def with_sign_of(size: tl.tensor, v: tl.tensor) -> tl.tensor:
    return from_bits((bits_of(size) & 0x7FFFFFFF) | (bits_of(v) & -0x80000000))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.ptx:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.where(a == b, from_bits(bits_of(a) & bits_of(b)), tl.where((a > b) | (a != a), a, b))


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.ptx:
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.where(a == b, from_bits(bits_of(a) | bits_of(b)), tl.where((a < b) | (a != a), a, b))


@triton.jit
def max_keeping_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def min_keeping_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def limited(v: tl.tensor, HIGH: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Clamped to -HIGH..HIGH, keeping NaN."""
    if CONFIG.ptx:
        return tl.clamp(v, -HIGH, HIGH, propagate_nan=tl.PropagateNan.ALL)
    else:  # a select between signed numbers can abort Triton 3.8's LLVM for AMD
        return with_sign_of(tl.where(tl.abs(v) > HIGH, number(HIGH), tl.abs(v)), v)


@triton.jit
def at_least(v: tl.tensor, LOW: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Pushed out of -LOW..LOW. `v` is not NaN."""
    if CONFIG.fp8:  # whose GPUs have this instruction too
        return tl.inline_asm_elementwise(
            "max.xorsign.abs.f32 $0, $1, $2;",
            "=f,f,f",
            [v, number(LOW)],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        return with_sign_of(tl.maximum(tl.abs(v), LOW), v)


@triton.jit
def by_instruction(v: tl.tensor, INSTRUCTION: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [v], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def nearest_whole(size: tl.tensor) -> tl.tensor:
    return tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size)


@triton.jit
def round_even(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.ptx:
        return by_instruction(v, "cvt.rni.f32.f32 $0, $1;")
    else:
        return with_sign_of(nearest_whole(tl.abs(v)), v)


@triton.jit
def trunc(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.ptx:
        return by_instruction(v, "cvt.rzi.f32.f32 $0, $1;")
    else:
        whole = nearest_whole(tl.abs(v))
        return with_sign_of(tl.where(whole > tl.abs(v), whole - 1.0, whole), v)


@triton.jit
def floor(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    whole = trunc(v, CONFIG)
    return tl.where(whole > v, whole - 1.0, whole)


@triton.jit
def ceil(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    whole = trunc(v, CONFIG)
    return tl.where(whole < v, whole + 1.0, whole)


@triton.jit
def round_away(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Adding the largest number below one half carries exactly when the fraction is a half or more."""
    return trunc(v + with_sign_of(number_of_bits(0x3EFFFFFF), v), CONFIG)


@triton.jit
def lifted(v: tl.tensor) -> tl.tuple:
    """The magnitude, times 2^24 if it is subnormal, so that its exponent field tells the truth."""
    subnormal = (bits_of(v) & 0x7F800000) == 0
    return tl.abs(v) * tl.where(subnormal, 16777216.0, 1.0), subnormal


@triton.jit
def exponent(v: tl.tensor) -> tl.tensor:
    size, subnormal = lifted(v)
    found = ((bits_of(size) >> 23) - tl.where(subnormal, 151, 127)).to(tl.float32)
    return tl.where(size == 0, negated(infinity()), tl.where(size < infinity(), found, size))


@triton.jit
def pow2(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    n = floor(limited(tl.where(v == v, v, 0.0), 200.0, CONFIG), CONFIG).to(tl.int32)
    power = from_bits(((n >> 1) + 127) << 23) * from_bits((n - (n >> 1) + 127) << 23)
    return tl.where(v == v, power, v)


@triton.jit
def power_of_two(v: tl.tensor, CARRY: tl.constexpr) -> tl.tensor:
    size, subnormal = lifted(v)
    power = from_bits((bits_of(size) + CARRY) & 0x7F800000)
    return tl.where(v == v, power * tl.where(subnormal, 5.9604644775390625e-08, 1.0), v)


@triton.jit
def pow2_floor(v: tl.tensor) -> tl.tensor:
    return power_of_two(v, 0)


@triton.jit
def pow2_ceil(v: tl.tensor) -> tl.tensor:
    return power_of_two(v, 0x7FFFFF)


@triton.jit
def sigmoid(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.ptx:
        power = by_instruction(v * -1.4426950408889634, "ex2.approx.ftz.f32 $0, $1;")
        return by_instruction(1.0 + power, "rcp.approx.ftz.f32 $0, $1;")
    else:
        return 1.0 / (1.0 + tl.exp(-v))


@triton.jit
def erf(v: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """By the CUDA kernels' polynomial."""
    if CONFIG.ptx:
        size = minimum(tl.abs(v), number(4.0), CONFIG)
        p = tl.fma(tl.fma(size, 1.00218924e-4, -4.61560121e-4), size, -2.30226689e-3)
        p = tl.fma(tl.fma(p, size, 0.0294525456), size, -0.14896369)
        p = tl.fma(tl.fma(p, size, -0.918328643), size, -1.62791371)
        return with_sign_of(1.0 - by_instruction(p * size, "ex2.approx.ftz.f32 $0, $1;"), v)
    else:
        return tl.erf(v)


@triton.jit
def divide(n: tl.tensor, d: tl.tensor) -> tl.tensor:
    n, d = tl.broadcast(n, d)
    return tl.div_rn(n, d)


@triton.jit
def product_or_zero(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    product = a * b
    return tl.where(product == product, product, 0.0)


@triton.jit
def corrected(n: tl.tensor, d: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The rounded quotient by a positive `d`, where nothing overflows or underflows. It keeps -0."""
    if CONFIG.ptx:
        reciprocal = by_instruction(d, "rcp.approx.ftz.f32 $0, $1;")
        reciprocal = tl.fma(reciprocal, tl.fma(negated(d), reciprocal, 1.0), reciprocal)
    else:
        reciprocal = divide(number(1.0), d)
    q = n * reciprocal
    return tl.fma(tl.fma(q, d, negated(n)), negated(reciprocal), q)


@triton.jit
def divide_shared(n: tl.tensor, d: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """IEEE's n / d, by the short sequence unless the tile holds something outside 2^-60..2^60."""
    n = tl.broadcast(n, d)[0]
    if CONFIG.ptx:
        least = tl.min(((bits_of(n) << 1) - 1).to(tl.uint32, bitcast=True), 2, keep_dims=True)  # zero wraps
        most = tl.reduce(tl.abs(n), 2, max_keeping_nan, keep_dims=True)
        plain = tl.min(((d >= 2.0**-60) & (d <= 2.0**60)).to(tl.int32), 2, keep_dims=True)
        if tl.min(tl.where((least >= 0x42FFFFFF) & (most <= 2.0**60), plain, 0)) != 0:
            q = corrected(n, d, CONFIG)
        else:
            q = divide(n, d)
        return q
    else:
        return divide(n, d)


@triton.jit
def divide_bounded(
    n: tl.tensor, d: tl.tensor, least: tl.tensor, most: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Likewise, where the magnitudes of `n` are zero or lie between those of `least` and `most`."""
    n = tl.broadcast(n, d)[0]
    if CONFIG.ptx:
        plain = (most == 0) | ((tl.abs(least) >= 2.0**-60) & (tl.abs(most) <= 2.0**60))
        if tl.min((plain & (d >= 2.0**-60) & (d <= 2.0**60)).to(tl.int32)) != 0:
            q = corrected(n, d, CONFIG)
        else:
            q = divide(n, d)
        return q
    else:
        return divide(n, d)


@triton.jit
def divide_moderate(n: tl.tensor, d: tl.tensor, CONFIG: tl.constexpr, BY_POWER: tl.constexpr) -> tl.tensor:
    if BY_POWER:
        return n * from_bits(0x7F000000 - bits_of(d))
    else:
        return corrected(n, d, CONFIG)


@triton.jit
def quotient(
    n: tl.tensor,
    d: tl.tensor,
    CONFIG: tl.constexpr,
    NOT_NAN: tl.constexpr = False,
    BY_POWER: tl.constexpr = False,
) -> tl.tensor:
    """n / d for a narrow cast to see: exact within 2^-40..2^40, and on the right side outside.

    A power of two moves the divisor near one, and takes its sign, zero, infinity and NaN to the numerator.
    """
    if CONFIG.interpreted:  # whose fma is not fused
        q = divide(n, d)
    else:
        size = tl.abs(d)
        power = from_bits(0x7F800000 - tl.maximum(bits_of(d) & 0x7F800000, 0x800000))
        scaled = n * with_sign_of(tl.where(size > 0, power, size + infinity()), d)
        near_one = tl.where((size > 0) & (size < infinity()), size * power, 1.0)
        if CONFIG.ptx and NOT_NAN:  # one instruction takes the magnitude, bounds it, and turns NaN into zero
            bounded = by_instruction(scaled, "{ .reg .f32 a; abs.f32 a, $1; mul.sat.f32 $0, a, 0f2B000000; }")
            q = with_sign_of(divide_moderate(bounded, near_one * 2.0**-41, CONFIG, BY_POWER), scaled)
        else:
            q = divide_moderate(limited(scaled, 1.2089258196146292e24, CONFIG), near_one, CONFIG, BY_POWER)
    if NOT_NAN and not CONFIG.ptx:
        q = tl.where(q == q, q, 0.0)
    return q
