"""What is timed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import qgen
from qgen.verify.compiling import required_inputs

WIDTH = 7168
TOKENS = (1, 64, 512, 4096, 32768)
LARGE = (4096, 32768)
HEADS, HEAD_SIZE, BLOCK_SIZE = 8, 128, 16
LATENT, ROTARY = 512, 64
CHUNKS = 8


@dataclass(frozen=True)
class Case:
    scheme: qgen.Scheme
    op: str = "quantize"
    """Or "dequantize", a built-in producer, or a function of qgen.kv."""
    shape: tuple[int, int] = (4096, WIDTH)
    scale_layout: str = "row_major"
    given: dict[str, float] = field(default_factory=dict)
    remark: str = ""

    def given_on(self, device: torch.device) -> dict[str, Any]:
        own = {name: torch.full((1,), value, device=device) for name, value in self.given.items()}
        return required_inputs(self.scheme.variants[0], device) | own

    @property
    def label(self) -> str:
        layout = "" if self.scale_layout == "row_major" else self.scale_layout
        return ", ".join(filter(None, (self.scheme.name, self.remark, layout)))


def normal(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def both_ways(cases: Iterable[Case]) -> list[Case]:
    """Each case's quantizer, if its scheme has one, and its dequantizer."""
    found = []
    for case in cases:
        found += [case] if case.scheme.variants[0].quantizer else []
        found += [] if case.given else [replace(case, op="dequantize")]
    return found


def at(cases: Iterable[Case], rows: Sequence[int], columns: Sequence[int] = (WIDTH,)) -> list[Case]:
    return [replace(case, shape=(m, k)) for case in cases for k in columns for m in rows]


def _named(*names: str) -> list[Case]:
    return [Case(qgen.scheme(name)) for name in names]


def _static() -> Case:
    return Case(qgen.scheme("fp8_tensor"), given={"scale": 6 / 448}, remark="static")


def peers() -> list[Case]:
    """The quantizers that serving engines have."""
    fp8, int8 = _named("fp8_group128", "fp8_token", "fp8_tensor"), _named("int8_token", "int8_token_asym")
    return at([*fp8, _static(), *int8], TOKENS)


def layouts() -> list[Case]:
    """Each scale layout."""
    pairs = [
        ("fp8_group128", "column_major"),
        ("fp8_group128", "tma_aligned"),
        ("fp8_group128_ue8m0", "packed_ue8m0"),
        ("mxfp8", "swizzled_128x4"),
        ("mxfp4", "swizzled_128x4"),
    ]
    return at(both_ways(Case(qgen.scheme(name), scale_layout=layout) for name, layout in pairs), LARGE)


def widths() -> list[Case]:
    """Other widths, at 117 million values."""
    cases = both_ways(_named("fp8_group128", "fp8_token", "fp8_tensor", "fp8_block128", "int8_token_asym"))
    return [case for k in (128, 2880, 4096, 28672) for case in at(cases, [16384 * WIDTH // k], [k])]


def formats() -> list[Case]:
    """Every built-in scheme but those that fit their scales in a loop, which `transforms` has some of."""
    plain = [
        case
        for case in _named(*qgen.schemes())
        if not any(v.quantizer and v.quantizer.loops for v in case.scheme.variants)
    ]
    given = {"global_scale": 6 / 1536}
    extra = [
        replace(case, given=given, remark="global scale given") for case in _named("nvfp4", "nvfp4_4over6")
    ]
    return at(both_ways([*plain, *extra]), LARGE)


def transforms() -> list[Case]:
    """Rotations, stochastic rounding and fitted scales."""
    nvfp4 = _named("nvfp4_rht", "nvfp4_stochastic", "nvfp4_rht_stochastic")
    given = [replace(case, given={"global_scale": 6 / 2688}, remark="global scale given") for case in nvfp4]
    casts = [*_named("mxfp4_hadamard", "mxfp4_hadamard(size=16)"), *given]
    fitted = _named("gguf_q2_k", "gguf_q4_k", "gguf_q6_k", "gguf_iq4_xs", "hqq4")
    return at(both_ways(casts), LARGE) + at(fitted, LARGE[:1])


def _doing(op: str, *cases: Case) -> list[Case]:
    return [replace(case, op=op) for case in cases]


def fused() -> list[Case]:
    """The fused ops that serving engines have."""
    token, group = _named("fp8_token", "fp8_group128")
    static = replace(_static(), given={"scale": 24 / 448})
    return at(_doing("rms_norm", token, group, static) + _doing("silu_mul", group, static), TOKENS)


def cache() -> list[Case]:
    """The cache writers that serving engines have, and the gather that undoes one."""
    paged = at(_doing("store", _static()) + _doing("gather", _static()), TOKENS, [HEADS * HEAD_SIZE])
    return paged + at(_doing("store_mla", *_named("fp8_ds_mla")), TOKENS, [LATENT + ROTARY])


def serving() -> list[Case]:
    """Fused ops and caches in other schemes."""
    token, group, int8, mxfp8, mxfp4, int4 = _named(
        "fp8_token", "fp8_group128", "int8_token", "mxfp8", "mxfp4", "int4_group128"
    )
    nvfp4 = Case(qgen.scheme("nvfp4"), given={"global_scale": 24 / 2688}, remark="global scale given")
    head = Case(qgen.scheme("fp8_head"), given=_static().given, remark="static")
    producers = _doing("rms_norm", int8, mxfp8, mxfp4, nvfp4, int4) + _doing(
        "silu_mul", token, int8, mxfp8, mxfp4, nvfp4, int4
    )
    for op in ("add_rms_norm", "layer_norm", "add_layer_norm", "gelu_mul", "gelu_tanh_mul"):
        producers += _doing(op, token, group, nvfp4)
    paged = [case for op in ("store", "gather") for case in _doing(op, head, token, int8, nvfp4, mxfp4)]
    chunked = _doing("dequantize_chunks", Case(qgen.scheme("nvfp4"), scale_layout="swizzled_128x4"), token)
    return [
        *at(producers, LARGE),
        *at(paged, [32768], [HEADS * HEAD_SIZE]),
        *at(_doing("store_mla", _static()), [32768], [LATENT + ROTARY]),
        *at(chunked, [CHUNKS * 7040 * 24], [HEAD_SIZE]),
    ]


SUITES = {
    suite.__name__: suite for suite in (peers, layouts, widths, formats, transforms, fused, cache, serving)
}
