"""The matmul for prepared weights. Without a GPU it runs on the host's model of one."""

from dataclasses import replace

import pytest
import torch

import qgen
from qgen.runtime.kernels.gemm.prepared import impl, shapes
from qgen.runtime.kernels.gemm.prepared.program import Shape
from qgen.runtime.ops import launchers
from qgen.runtime.ops.products import describe
from tests.matmul.formats import FORMATS, prepared, scheme_of, weights
from tests.matmul.support import assert_grouped, assert_matmul, on_hopper, operand, run_config, tensor
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, normal, values

pytestmark = on_hopper
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CUDA = {"backend": "cuda", "arch": "sm90"}
TWICE_ROUNDED = {BF16: 0.003, F16: 0.0004}
"""Each rounding adds 0.0017 or 0.0002 to the relative error, in quadrature."""
ROUNDED_BY_ITS_SPEC = ("ct_int4_g128_asym", "ct_nvfp4")
"""Their dequantized values are rounded to bf16, which the matmul does not repeat."""
SMALL = Shape(8, 32, 2, 3)


@pytest.fixture(autouse=True)
def few_shapes(monkeypatch, request):
    """The host takes a second to compile each."""
    if not HAS_GPU and "shape" not in request.fixturenames and "in_turn" not in request.node.name:
        monkeypatch.setattr(shapes, "table", lambda *_: {SMALL: (1, 1, 1, 1)})
    yield
    impl._template.cache_clear(), launchers.forget()


def tolerance(a, name):
    return TWICE_ROUNDED[F16 if a == F16 and name not in ROUNDED_BY_ITS_SPEC else BF16]


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(d, n) for i, n in enumerate(FORMATS) for d in (BF16, F16) if HAS_GPU or d == BF16 or i % 3 == 0],
)
def test_each_weight_alone_and_their_sums(dtype, name):
    """An identity shows each weight, so a zero must stay zero and nothing may cancel."""
    q = weights(name, 24, 168)
    w, a = prepared(q), operand(dtype, 5, 168)
    assert_matmul(qgen.matmul(a, w, out_dtype=F32, **CUDA), a, q, tolerance(dtype, name))
    rows = torch.eye(168, dtype=dtype, device=DEVICE)[:: 1 if HAS_GPU else 11]
    found, expected = qgen.matmul(rows, w, out_dtype=F32, **CUDA), values(rows) @ values(q).T
    assert ((found - expected).abs() <= 2**-6 * expected.abs()).all()


PAIRS = [
    ("fp8_token", "int4_group128", 8),
    ("int8_token", "int4_group128", 8),
    ("fp8_group128", "fp8_block128", 8),
    ("fp8_e5m2_tensor", "e2m1_g64", 8),
    ("fp8_token", "ct_int4_g128_asym", 8),
    ("int8_group128", "ct_int4_g128_asym", 8),
    ("int8_token", "int3_g64", 8),
    ("fp8_token", "int8_token", 16),
    ("mxfp8", "mxfp4", 16),
    ("nvfp4", "nvfp4", 16),
    ("int8_token_asym", "int4_group128", 16),
]


@pytest.mark.parametrize(("a", "name", "bits"), PAIRS)
def test_quantized_activations(a, name, bits):
    x, q = operand(a, 2, 3, 272), weights(name, 24, 272)
    w, out = prepared(q), torch.empty(2, 3, 24, device=DEVICE)
    assert impl.takes_as_it_is(describe(x, w, None, None, out, "sm90", False)) == (bits == 8)
    exact = bits == 8 and name not in ROUNDED_BY_ITS_SPEC
    # Tensor cores keep about 13 bits of a sum of FP8 products; in 16 bits, a is rounded too.
    assert_matmul(qgen.matmul(x, w, out=out, **CUDA), x, q, (5e-4 if HAS_GPU else 2e-6) if exact else 0.0035)


def listed_shapes():
    for hopper, bits in (True, 16), (True, 8), (False, 16), (False, 8):
        both = {
            shape: 0 for flags in ((0, 0), (1, 0), (0, 1)) for shape in shapes.table(hopper, bits, *flags)
        }
        for shape in both:
            name = f"{'hopper' if hopper else 'portable'}{bits}-{shape.rows}x{shape.columns}"
            yield pytest.param(shape, bits, "sm90" if hopper else "sm89", id=name)


def check_shape(shape, bits, arch, m, n, k, split=1):
    a, q = operand(BF16 if bits == 16 else "int8_group128", m, k), weights("int3_g64", n, k)
    frame, bias, w = torch.full((m + 2, n + 4), 7.0, device=DEVICE), normal(n), prepared(q)
    out, alone = frame[1:-1, 2:-2], impl.Templated(lambda _: (impl.PreparedTemplate({shape: ()}),), None)
    problem, found = describe(a, w, bias, None, out, arch, False), []
    for _ in range(1 + HAS_GPU):
        run_config(alone, replace(shape.config, split_k=split), problem, a, w, out, bias)
        found.append(out.clone())
    assert_matmul(out, a, q, TWICE_ROUNDED[BF16], bias)
    assert_same_bytes(found[0], found[-1])
    out.fill_(7)
    assert (frame == 7).all()
    return found[0]


@pytest.mark.parametrize(("shape", "bits", "arch"), list(listed_shapes()))
def test_tiles_hang_over_every_edge_and_go_round_the_pipeline(shape, bits, arch):
    check_shape(shape, bits, arch, 3, 18, 128 * shape.ways * (shape.stages + 1) + 16)
    check_shape(
        shape, bits, arch, shape.rows + 1, shape.columns + 2, 272, 3 if shape.splits or shape.in_turn else 1
    )


@pytest.mark.parametrize("bits", [16, 8])
def test_parts_in_turn_give_a_clusters_bits(bits):
    listed = shapes.table(True, bits, False, True)
    pair = [next(shape for shape in listed if getattr(shape, kind)) for kind in ("splits", "in_turn")]
    assert_same_bytes(*(check_shape(shape, bits, "sm90", 5, 18, 912, 3) for shape in pair))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "bits", "arch"), list(listed_shapes()))
def test_large_products_go_from_tile_to_tile(shape, bits, arch):
    check_shape(shape, bits, arch, 3 * shape.rows + 1, 19002, 1296)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 33, 67), (9, 200, 130), (0, 16, 128)])
def test_ragged_sizes_and_any_strides(m, n, k):
    a, q = operand(BF16, k, m).T, weights("int4_group128_asym", n, k)
    out = torch.empty(n, m, dtype=F16, device=DEVICE).T
    qgen.matmul(a, prepared(q), out=out, **CUDA)
    if m:
        assert_matmul(out, a, q, TWICE_ROUNDED[BF16])
    assert_same_bytes(
        qgen.matmul(a[:1].flatten()[:k] if m else a, prepared(q), out_dtype=F16, **CUDA).flatten(),
        out[:1].flatten(),
    )


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", ["int4_group128", "mxfp4", "nf4"])
def test_weights_of_any_size(dtype, name):
    sizes = torch.tensor([1e-30, 1e-9, 1, 1e6, 1e30, 0], device=DEVICE)[:, None]
    q, a = (
        qgen.quantize(normal(6, 256).float() * sizes, name, backend="torch"),
        normal(2, 256, seed=1).to(dtype),
    )
    assert_matmul(qgen.matmul(a, prepared(q), out_dtype=F32, **CUDA), a, q, TWICE_ROUNDED[BF16])


@pytest.mark.parametrize("name", ["fp8_token", "int4_group128", "mxfp4"])
def test_nan_stays_in_its_row_and_its_column(name):
    q, a = weights(name, 20, 136), operand(BF16, 3, 136)
    (q.codes if name == "fp8_token" else q.scale)[5].view(torch.uint8)[-2:] = 0xFF
    a[1, 7] = torch.nan
    expected = torch.zeros(3, 20, dtype=torch.bool)
    expected[1], expected[:, 5] = True, True
    assert torch.equal(qgen.matmul(a, prepared(q), out_dtype=F32, **CUDA).isnan().cpu(), expected)


def test_negative_scales():
    a, q = (
        qgen.empty("int8_token", (1, 256), device=DEVICE),
        qgen.empty("int4_group128", (16, 256), device=DEVICE),
    )
    a.codes.fill_(1), a.scale.fill_(1), q.codes.fill_(0x11), q.scale.copy_(torch.tensor([1, -0.5]))
    assert (qgen.matmul(a, prepared(q), out_dtype=F32, **CUDA) == 64).all()


@pytest.mark.parametrize("a", [BF16, "fp8_group128"], ids=str)
def test_groups(a):
    counts = [9, 0, 1, 3]
    x, q = operand(a, 16, 272), weights("int3_g64", 4, 40, 272)
    assert_grouped(
        qgen.grouped_matmul(x, prepared(q), tensor(counts), F32, **CUDA), x, q, counts, TWICE_ROUNDED[BF16]
    )
    x, out = operand(a, 4, 10, 272), torch.full((4, 10, 40), 7.0, device=DEVICE)
    qgen.grouped_matmul(x, prepared(q), tensor(counts), out=out, **CUDA)
    for group, count in enumerate(counts):
        assert (out[group, count:] == 7).all()
        if count:
            assert_matmul(out[group, :count], values(x)[group, :count], values(q)[group], TWICE_ROUNDED[BF16])


@pytest.mark.parametrize(
    ("scheme", "name"), [(None, "gguf_q4_k"), ("fp8_token", "int4_group128"), ("mxfp8", "mxfp4")]
)
def test_an_expert_layer(scheme, name):
    x, pair = normal(5, 256) / 8, (weights(name, 3, 512, 256), weights(name, 3, 256, 256, seed=2))
    routes = normal(5, 2).float().softmax(-1), tensor([[0, 1], [2, 0], [1, -1], [0, 2], [2, 1]])
    expected = qgen.moe(x, *pair, *routes, input_scheme=scheme, backend="torch")
    found = qgen.moe(x, *map(prepared, pair), *routes, input_scheme=scheme, **CUDA)
    # Where the inner activations are quantized, a last bit of the first product can move a code.
    assert (found - expected).float().norm() <= (0.02 if scheme else 0.008) * expected.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm90", "sm80"])
@pytest.mark.parametrize(
    ("a", "name", "prepares"),
    [
        (BF16, "gguf_q5_1", True),
        ("fp8_token", "int4_group128", True),
        (BF16, "int4_group128", False),
        ("fp8_group128", "fp8_block128", False),
        ("int8_token", "int8_token", False),
    ],
    ids=str,
)
def test_a_rows_bits_do_not_depend_on_the_batch(a, name, prepares, arch):
    x, q = normal(1500, 4096), weights(name, 2048, 4096)
    w = prepared(q, arch) if prepares else q

    def product(rows):
        rows = rows if a == BF16 else qgen.quantize(rows, a)
        return qgen.matmul(
            rows, w, batch_invariant=True, arch=arch, backend="cuda" if arch == "sm90" else None
        )

    whole = product(x)
    for start, count in (0, 1), (5, 2), (9, 16), (100, 33), (7, 100), (300, 257), (1, 700):
        assert_same_bytes(product(x[start : start + count]), whole[start : start + count])


@pytest.mark.gpu
def test_two_graphs_replay_in_any_order():
    a, w = normal(1, 7168), qgen.prepare(qgen.quantize(normal(1024, 7168, seed=1), scheme_of("int3_g64")))
    expected, graphs, found = qgen.matmul(a, w), [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            found.append(qgen.matmul(a, w))
    for place in 1, 0, 0:
        graphs[place].replay()
        assert_same_bytes(found[place], expected)
