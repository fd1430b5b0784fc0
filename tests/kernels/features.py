"""A user's schemes that between them use each of the language's loops, inputs and tables."""

import math

import torch

import qgen
from tests.support import DEVICE

SPEC = qgen.parse_spec("""
scheme rotated(size, signs = 0, format = int8) {
    transform = hadamard(size, signs); dtype = format; granularity = group(32); scale_rule = absmax
}
scheme rotated_token extends fp8_token { transform = hadamard(128) }
scheme dithered(format) {
    dtype = format; granularity = group(32); scale_rule = absmax
    encode = format(x / scale, stochastic)
}
format coarse = table(0.001, 0.004, 0.016, 0.03, 0.06, 0.3, 0.5)
scheme snapped(format) {
    dtype = format; granularity = group(128); scale_rule = absmax
    decode = code * coarse(scale)
}
scheme refitted {
    dtype = int4; granularity = group(32)
    repeat 5 {
        let level = int4(x / step)
        carry step = max(amax, 1e-6) / 7 then max(sum(x * level) / max(sum(level * level), 1), 1e-7)
    }
    scale_rule = step
}
scheme clipped {
    dtype = int4; granularity = group(32)
    input importance: f32 per column = 1
    choose keep in range(0.5, 1.05, 0.1) by sum(importance * error * error)
    scale_rule = max(amax, 1e-6) * keep / 7
}
scheme clipped_token extends clipped { granularity = row }
scheme smoothed {
    dtype = int8; granularity = row
    input activations: f32 per column = 1
    store smoothing: f32 per column = pow(activations, -0.5)
    let y = x / smoothing
    scale_rule = max(amax(y), 1e-10) / 127
    encode = y / scale
    decode = code * scale * smoothing
}
scheme mx_plus {
    "The peak's exponent is known, so its code is all mantissa"
    dtype = uint4; granularity = group(32)
    store scale: e8m0 = pow2(exponent(amax) - 2)
    store top: uint5 = peak_index
    let size = abs(x) / scale
    encode = where(x < 0, 8, 0) + min(round(where(index == top, (size - 4) * 2, size)), 7)
    let magnitude = where(code < 8, code, code - 8)
    decode = where(code < 8, scale, -scale) * where(index == top, 4 + magnitude / 2, magnitude)
}
scheme logarithmic {
    dtype = int8; granularity = group(32); scale_rule = max(amax, 1e-10)
    encode = sign(x) * max(127 + 8 * log2(abs(x) / scale), 0)
    decode = sign(code) * scale * pow(2, (abs(code) - 127) / 8)
}
scheme booked(level, format = uint4) {
    dtype = format; granularity = group(32); scale_rule = max(amax, 1e-10)
    codebook book: f16 per level
}
scheme trits {
    dtype = uint2; qmax = 2; granularity = group(40)
    store scale: f16 = mean(abs(x))
    encode = round(x * divide_or_zero(1, scale)) + 1
    decode = (code - 1) * scale
    record = scale, codes(base=3)
}
""")

NAMES = [
    "rotated(16)", "rotated(256, 3, e2m1)", "rotated_token", "dithered(int4)", "dithered(e4m3)",
    "dithered(nf4)", "refitted", "clipped", "clipped_token", "smoothed", "mx_plus", "logarithmic",
    "booked(tensor)", "booked(row, uint3)", "trits",
]  # fmt: skip


def scheme_of(name):
    return qgen.scheme(name) if name in qgen.schemes() else SPEC[name]


def book(*shape):
    return torch.arange(math.prod(shape), device=DEVICE).view(shape).mul(2.4).sin().half()


def given_for(name, shape):
    if name.startswith("booked"):
        return {"book": book(*shape[:-1], 8) if "row" in name else book(16)}
    if name.startswith("clipped"):
        return {"importance": torch.linspace(0, 3, shape[-1], device=DEVICE)}
    if name == "smoothed":
        return {"activations": torch.logspace(-2, 2, shape[-1], device=DEVICE)}
    return {"seed": 11} if name.startswith("dithered") else {}
