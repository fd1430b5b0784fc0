"""Weight formats that between them reach every decoder, and random tensors of any."""

import torch

import qgen
from tests.matmul.support import operand

ABSMAX = "scale_rule = absmax; scale_format"
SPEC = qgen.parse_spec(f"""
format three = table(-1, -0.6, -0.3, -0.1, 0.1, 0.3, 0.6, 1)
format wide = table({", ".join(str(round((n - 15.3) ** 3 / 999, 4)) for n in range(31))})
format odd = table(3, -1, 1, -3)
format signs = table(-1, 1)
format ternary = table(-1, 0, 1)
format coded = table(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
scheme int2_g64 {{ dtype = int2; granularity = group(64); {ABSMAX} = f16 }}
scheme int3_g64 {{ dtype = int3; granularity = group(64); {ABSMAX} = f16 }}
scheme int5_g8 {{ dtype = int5; granularity = group(8); {ABSMAX} = bf16 }}
scheme int6_g96 {{ dtype = int6; granularity = group(96); {ABSMAX} = f32 }}
scheme int7_blocks {{ dtype = int7; granularity = block(24, 256); {ABSMAX} = f32 }}
scheme binary {{ dtype = signs; granularity = group(128); {ABSMAX} = f16 }}
scheme ternary {{ dtype = ternary; granularity = tensor; {ABSMAX} = f32 }}
scheme halves {{ dtype = odd; granularity = group(32); {ABSMAX} = f16 }}
scheme table3 {{ dtype = three; granularity = group(16); {ABSMAX} = bf16 }}
scheme table5 {{ dtype = wide; granularity = group(64); {ABSMAX} = f32 }}
scheme e3m2 {{ dtype = e3m2; granularity = group(128); {ABSMAX} = f16 }}
scheme e2m1_g64 {{ dtype = e2m1; granularity = group(64); {ABSMAX} = f16 }}
scheme if4 {{
    granularity = group(16); choose kind in (int4, e2m1) by sum(error * error); dtype = kind
    store picked: uint1 = kind; {ABSMAX} = bf16
}}
scheme best_of_three {{
    granularity = group(32); choose kind in (int4, e2m1, nf4) by sum(error * error); dtype = kind
    store picked: uint2 = kind; {ABSMAX} = f16
}}
scheme table_and_mean {{
    dtype = three; granularity = group(32); store mean: f16 = (hi + lo) / 2; store scale: f16 = (hi - lo) / 2
    encode = (x - mean) / scale; decode = code * scale + mean
}}
scheme companded {{
    dtype = int4; granularity = group(64); store scale: f32 = amax / 49
    encode = where(x < 0, -1, 1) * sqrt(abs(x / scale)); decode = code * abs(code) * scale
}}
scheme float_zero {{
    dtype = uint3; granularity = group(64); store scale: f16 = (hi - lo) / 7; store zero: f16 = -lo / scale
    encode = x / scale + zero; decode = (code - zero) * scale
}}
scheme coded_scales {{
    dtype = int4; granularity = group(32); store scale: coded = amax / 7
    encode = x / scale; decode = code * scale
}}
""")
BUILT_IN = [
    "int4_group128", "int4_group128_asym", "ct_int4_g128_asym", "nvfp4", "ct_nvfp4", "mxfp4", "mxfp6_e2m3",
    "mxfp8", "mxfp8_e5m2", "mxint8", "nf4", "fp8_token", "fp8_block128", "int8_token", "int8_token_asym",
    "gguf_q4_0", "gguf_q4_1", "gguf_q5_1", "gguf_q8_0", "gguf_q4_k", "gguf_q6_k", "gguf_iq4_nl",
    "gguf_mxfp4", "gguf_q2_k", "gguf_q3_k", "gguf_q5_k", "gguf_iq4_xs", "gguf_tq1_0", "hqq4", "nf4_double",
]  # fmt: skip
FORMATS = [*BUILT_IN, *SPEC]


def scheme_of(name):
    return SPEC[name] if name in SPEC else qgen.scheme(name)


def weights(name, *shape, seed=1):
    return qgen.quantize(operand(torch.float32, *shape, seed=seed), scheme_of(name), backend="torch")


def prepared(q, arch="sm90", **options):
    w = qgen.prepare(q, backend="cuda", arch=arch, **options)
    assert isinstance(w, qgen.PreparedTensor)
    return w
