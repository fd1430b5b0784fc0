"""Products against float64 on the dequantized operands."""

import pytest
import torch

import qgen
from tests.fixtures import backends
from tests.matmul.support import BF16_WEIGHTS, F16_WEIGHTS, FP8_SUMS, check, operand
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, normal, values

backend = backends("torch", "triton", "cpu")
PAIRS = [
    ("fp8_group128", "fp8_block128", FP8_SUMS),
    ("fp8_token", "fp8_token", FP8_SUMS),
    ("fp8_e5m2_tensor", "fp8_group(size=96)", FP8_SUMS),
    ("fp8_group128", "int4_group128_asym", FP8_SUMS),
    ("mxfp8", "mxfp4", FP8_SUMS),
    ("int8_token", "int8_tensor", 2e-7),
    ("int8_token_asym", "int8_token", 2e-7),
    ("int8_token", "int8_tensor_asym", 2e-7),
    ("group_asym", "int8_block128", 3e-7),
    ("int8_token", "ct_int4_g128_sym", BF16_WEIGHTS),
    ("fp8_token", "int8_token", 2e-6),
    ("nvfp4", "nvfp4", 2e-6),
    ("int8_token_asym", "int8_token_asym", 2e-6),
    ("fp8_column", "gguf_q4_1", 2e-6),
    (torch.bfloat16, "int4_group128", 2e-6),
    (torch.float16, "int4_group128_asym", 2e-6),
    (torch.bfloat16, "fp8_block128", 2e-6),
    (torch.bfloat16, "mxfp4", 2e-6),
    (torch.bfloat16, "nvfp4", BF16_WEIGHTS),
    (torch.float16, "nf4", F16_WEIGHTS),
    (torch.bfloat16, "gguf_q6_k", BF16_WEIGHTS),
    (torch.float16, "own_table", F16_WEIGHTS),
    (torch.float32, "int4_group128", 2e-6),
    ("int8_token", torch.bfloat16, 2e-6),
    (torch.bfloat16, torch.float16, 2e-6),
]


@pytest.mark.parametrize(("a", "b", "tolerance"), PAIRS, ids=lambda v: str(v).removeprefix("torch.")[:18])
def test_pairs(a, b, tolerance, backend):
    for m, n, k in [(3, 130, 272), (300, 400, 2048), (70, 129, 333)] if HAS_GPU else [(3, 70, 140)]:
        check(operand(a, m, k), operand(b, n, k, seed=1), backend, tolerance)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (20, 70, 45), (260, 130, 160), (2, 16, 2176)])
@pytest.mark.parametrize(("a", "b", "tolerance"), [PAIRS[0], PAIRS[6]], ids=["fp8", "int8"])
def test_sizes(a, b, tolerance, m, n, k, backend):
    check(operand(a, m, k), operand(b, n, k, seed=1), backend, tolerance)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("fp8_group128", "tma_aligned"), ("fp8_group128_ue8m0", "packed_ue8m0"), ("mxfp8", "swizzled_128x4")],
)
def test_layouts(name, layout, backend):
    check(
        operand(name, 5, 256, layout=layout), operand(name, 40, 256, seed=1, layout=layout), backend, FP8_SUMS
    )


@pytest.mark.parametrize("arch", ["sm80", "gfx942"])
def test_fp8_without_its_tensor_cores(arch, backend):
    a, b = (qgen.quantize(normal(rows, 256, seed=rows), "fp8_group128", arch=arch) for rows in (5, 40))
    check(a, b, backend, 2e-6, arch=arch)


@pytest.mark.parametrize(
    ("a", "b"),
    [((64,), (9, 64)), ((2, 3, 4, 64), (9, 64)), ((5, 1, 64), (9, 64)), ((2, 3, 4, 64), (2, 3, 9, 64))],
)
@pytest.mark.parametrize("name", ["int8_token", "int8(matrix)", torch.bfloat16], ids=str)
def test_leading_dimensions(name, a, b, backend):
    check(operand(name, *a), operand("int8_token", *b, seed=1), backend, 2e-6)


def test_views_bias_and_the_one_rounding(backend):
    a = torch.randint(-9, 9, (3, 2, 4, 130), device=DEVICE).bfloat16().transpose(0, 1)[..., ::2]
    codes = torch.randint(-128, 128, (65, 40), dtype=torch.int8, device=DEVICE).T
    b = qgen.QuantizedTensor("int8_tensor", (40, 65), codes=codes, scale=torch.tensor([8.0], device=DEVICE))
    bias, frame = (
        (normal(80) * 64).round().half()[::2],
        torch.zeros(2, 3, 4, 82, dtype=torch.float16, device=DEVICE),
    )
    expected = torch.zeros_like(frame)
    expected[..., 1:81:2] = values(a) @ values(b).T + bias
    qgen.matmul(a, b, bias, out=frame[..., 1:81:2], backend=backend)
    assert_same_bytes(frame, expected)
    assert expected.isinf().any()


def test_zero_points_are_exact_in_integers(backend):
    """The zero point's term is so large that fp32 would lose the rest."""
    codes, weights = (
        torch.randint(100, 128, (rows, 4096), dtype=torch.int8, device=DEVICE) for rows in (2, 16)
    )
    one, zero_point = torch.ones(1, device=DEVICE), torch.tensor([113], dtype=torch.int32, device=DEVICE)
    a = qgen.QuantizedTensor("int8_tensor_asym", codes.shape, codes=codes, scale=one, zero_point=zero_point)
    b = qgen.QuantizedTensor("int8_tensor", weights.shape, codes=weights, scale=one)
    expected = ((codes.double() - 113) @ weights.double().T).float()
    for sums, shift in ((None, 0), (weights.sum(1), 0), (weights.sum(1).int() + 2, -226)):
        assert_same_bytes(
            qgen.matmul(a, b, None, torch.float32, code_sums=sums, backend=backend), expected + shift
        )


def test_nothing_past_the_last_scale_is_read(backend):
    def followed_by_nan(rows, seed):
        q, frame = (
            operand("mxfp8", rows, 32, seed=seed),
            torch.full((rows, 8), 0xFF, dtype=torch.uint8, device=DEVICE),
        )
        frame[:, :1] = q.scale.view(torch.uint8)
        return qgen.QuantizedTensor("mxfp8", q.shape, codes=q.codes, scale=frame[:, :1])

    check(followed_by_nan(3, 0), followed_by_nan(5, 1), backend, FP8_SUMS)
    check(normal(3, 32), followed_by_nan(5, 1), backend, 2e-6)


def test_a_nan_stays_in_its_row(backend):
    x = normal(3, 128)
    x[1, 5] = torch.nan
    found = qgen.matmul(qgen.quantize(x, "fp8_token"), operand("fp8_token", 8, 128), backend=backend)
    assert found.isnan().tolist() == [[row == 1] * 8 for row in range(3)]


def test_a_row_can_be_independent_of_its_batch(backend):
    x, b = normal(300 if HAS_GPU else 20, 1024), operand("fp8_block128", 64, 1024)

    def product(rows):
        return qgen.matmul(
            qgen.quantize(rows, "fp8_group128"), b, None, torch.float32, batch_invariant=True, backend=backend
        )

    assert_same_bytes(product(x[7:8]), product(x)[7:8])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "k"), [("fp8_token", 32768), ("int8_token_asym", 1 << 18)])
def test_long_sums_neither_drift_nor_overflow(name, k):
    a, b = (
        qgen.quantize(normal(300, k, seed=seed) / 50 + 1, scheme)
        for seed, scheme in enumerate((name, name.removesuffix("_asym")))
    )
    check(a, b, "triton", 1e-3 if name == "fp8_token" else 1e-5)
    assert_same_bytes(qgen.matmul(a, b), qgen.matmul(a, b))


@pytest.mark.gpu
def test_no_compile_after_warm_up_and_a_graph_replays(caplog):
    b, x = operand("int8_token", 256, 1024), normal(600, 1024)
    qgen.matmul(qgen.quantize(x[:8], "int8_token"), b)
    with caplog.at_level("INFO", "qgen"):
        for rows in (1, 16, 129, 600):
            qgen.matmul(qgen.quantize(x[:rows], "int8_token"), b)
    assert "compiling" not in caplog.text
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = qgen.matmul(qgen.quantize(x[:8], "int8_token"), b)
    x.neg_()
    graph.replay()
    assert_same_bytes(found, qgen.matmul(qgen.quantize(x[:8], "int8_token"), b))


def test_fullgraph():
    b, x, bias = operand("nvfp4", 24, 64), normal(5, 64), normal(24)

    def layer(x):
        return qgen.matmul(qgen.quantize(x, "fp8_token"), b, bias, batch_invariant=True)

    torch.compiler.reset()
    assert_same_bytes(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 8), (3, 0, 8), (3, 4, 0)])
def test_empty(m, n, k, backend):
    bias = normal(n)
    found = qgen.matmul(
        qgen.quantize(normal(m, k), "fp8_token"), qgen.quantize(normal(n, k), "mxfp4"), bias, backend=backend
    )
    assert_same_bytes(found, bias.expand(m, n))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda a, b: qgen.matmul(a, operand("mxfp4", 4, 32)),
            ValueError,
            r"fp8_token \[2, 16\].*mxfp4 \[4, 32\]",
        ),
        (lambda a, b: qgen.matmul(a, operand("mxfp4", 3, 4, 16)), ValueError, "leading dimensions"),
        (lambda a, b: qgen.matmul(a, normal(16)), ValueError, r"b \[\.\.\., N, K\]"),
        (lambda a, b: qgen.matmul(a.codes, b), TypeError, "a must be bfloat16"),
        (lambda a, b: qgen.matmul(a, b, normal(5)), ValueError, r"bias must have shape \[4\]"),
        (lambda a, b: qgen.matmul(a, b, None, torch.int8), TypeError, "out_dtype"),
        (lambda a, b: qgen.matmul(a, b, out=normal(4, 2)), ValueError, "out must have shape"),
        (lambda a, b: qgen.matmul(a, b, code_sums=b.codes.sum(1)), ValueError, "code_sums is for INT8"),
        (lambda a, b: qgen.matmul(a, b, backend="cuda"), ValueError, "cannot run fp8_token x int8_token"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(operand("fp8_token", 2, 16), operand("int8_token", 4, 16))
