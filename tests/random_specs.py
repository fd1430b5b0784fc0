"""Valid specs drawn from a seed, with formats, levels and rules that no built-in scheme has."""

import math
import random
import re

SCALE_FORMATS = (
    "f32",
    "bf16",
    "f16",
    "e4m3fn",
    "e5m2",
    "e8m0",
    "float(exponent=4, mantissa=2, signed=false)",
)
GUARDED = "max(amax, 1e-10)"


def random_spec(seed):
    """The text of a scheme called `drawn`. Neighbouring seeds take the rules, and the widths, in turn."""
    rng = random.Random(seed)
    rule, bits = RULES[seed % len(RULES)], 2 + seed % 7
    # Without a record a block must fill whole bytes, and a record must anyway.
    size = 8 // math.gcd(8, bits) * rng.choice([1, 2, 3, 4, 8])
    size *= 4 if size < 4 else 1
    in_record = rng.random() < 0.4
    others = ["row", "tensor", "column", "matrix", f"block({rng.choice([2, 3, 4])}, {size})"]
    grouped = in_record or rule is _two_levels or rng.random() < 0.4
    granularity = f"group({size})" if grouped else rng.choice(others)
    statements = [f"granularity = {granularity}", *rule(rng, bits, size)]
    if in_record:
        statements.append(_record(rng, bits, size, _whole_byte_fields(statements)))
    body = "".join(f"    {statement}\n" for statement in statements)
    return f"scheme drawn {{\n{body}}}\n"


def _float(rng, bits):
    exponent = rng.randint(1, min(5, bits - 1))
    mantissa = bits - 1 - exponent
    specials = ["none", *["nan", "fnuz"] * (bits > 3), *["ieee"] * (exponent > 1 and mantissa > 0)]
    return f"float(exponent={exponent}, mantissa={mantissa}, specials={rng.choice(specials)})"


def _int(rng, bits):
    return f"int{bits}"


def _table(rng, bits):
    inner = rng.sample(
        range(-255, 256), rng.randint(2 ** (bits - 1) + 1, min(2**bits, 2 ** (bits - 1) + 8)) - 2
    )
    values = [-1, 1, *(value / 256 for value in inner)]
    rng.shuffle(values)
    return f"table({', '.join(map(str, values))})"


def _element(rng, bits):
    return rng.choice([_float, _float, _int, _table])(rng, bits)


def _scale(rng, value):
    return f"store scale: {rng.choice(SCALE_FORMATS)} = {value}"


def _one_scale(rng, bits, size):
    statistic = rng.choice([GUARDED, "peak", "pow2_ceil(amax)", "3 * sqrt(mean(x * x))", "max(hi, -lo)"])
    encode = rng.choice(["x / scale", "x * (1 / scale)", "trunc(x / scale)", "round_away(x / scale)"])
    return [f"dtype = {_element(rng, bits)}", _scale(rng, f"{statistic} / qmax"), f"encode = {encode}"]


def _lookup(rng, bits, size):
    return [f"dtype = {_table(rng, bits)}", _scale(rng, GUARDED)]


def _power_of_two(rng, bits, size):
    rule = rng.choice(["floor", "ceil", "even", "rceil"])
    return [f"dtype = {rng.choice([_float, _int])(rng, bits)}", f"scale_rule = {rule}"]


def _zero_point(rng, bits, size):
    format = rng.choice(["int32", "uint8", f"uint{bits}"])
    return [f"dtype = uint{bits}", f"scale_rule = affine(zero_point_format={format})"]


def _minimum(rng, bits, size):
    return [
        f"dtype = uint{bits}",
        f"store least: {rng.choice(['f16', 'bf16', 'f32'])} = lo",
        _scale(rng, "max(hi - least, 1e-10) / qmax"),
        "encode = (x - least) / scale",
        "decode = code * scale + least",
    ]


def _two_levels(rng, bits, size):
    level = rng.choice(["tensor", "row", "matrix", f"group({size * rng.choice([2, 3, 4])})"])
    inner = rng.choice(["e4m3fn", "uint6", "uint4", "e3m2"])
    return [
        f"dtype = {_element(rng, bits)}",
        f"store outer: {rng.choice(['f32', 'bf16'])} per {level} = {GUARDED} / (qmax * 15)",
        f"store scale: {inner} = amax / qmax / outer",
        "encode = where(scale == 0, 0, x / (scale * outer))",
        "decode = code * scale * outer",
    ]


def _criterion(rng):
    return rng.choice(["sum(error * error)", "sum(abs(error))", "amax(error)"])


def _chosen_clip(rng, bits, size):
    candidates = ", ".join(map(str, [1, *rng.sample([0.5, 0.75, 0.9, 1.25], rng.randint(1, 2))]))
    return [
        f"dtype = {_element(rng, bits)}",
        f"choose keep in ({candidates}) by {_criterion(rng)}",
        _scale(rng, f"{GUARDED} * keep / qmax"),
    ]


def _chosen_format(rng, bits, size):
    return [
        f"choose kind in (int{bits}, {rng.choice([_float, _table])(rng, bits)}) by {_criterion(rng)}",
        "dtype = kind",
        f"store picked: {rng.choice(['uint1', 'uint8'])} = kind",
        _scale(rng, "absmax"),
    ]


RULES = (_one_scale, _lookup, _power_of_two, _zero_point, _minimum, _two_levels, _chosen_clip, _chosen_format)


def _whole_byte_fields(statements):
    text = "\n".join(statements)
    stored = re.findall(r"store (\w+): (?:f32|b?f16|e4m3fn|e5m2|e8m0|uint8) =", text)
    return [*stored, *["scale"] * ("scale_rule" in text)]


def _record(rng, bits, size, fields):
    """Some of the fields among the codes, which may lie in two planes and out of order."""
    order = rng.choice(["order=halves", "order=(1, 0)", ""]) if size % 2 == 0 else ""
    if size % 8 == 0 and rng.random() < 0.5:
        cut = rng.randint(1, bits - 1)
        codes = [f"codes(bits={cut}..{bits - 1})", f"codes(bits=0..{cut - 1}{order and ', '}{order})"]
    else:
        codes = [f"codes({order})" if order else "codes"]
    items = [*codes, *(field for field in fields if rng.random() < 0.8), *["pad(1)"] * rng.randint(0, 1)]
    rng.shuffle(items)
    return f"record = {', '.join(items)}"
