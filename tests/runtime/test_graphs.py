"""The ops under torch.compile, in CUDA graphs, and on other streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qgen
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn

OWN = qgen.parse_spec("scheme own { dtype = int5; granularity = group(32); scale_rule = absmax }")["own"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


def test_fake_and_real_strides_agree():
    seen = []

    def spy(graph, inputs):
        [scale] = graph.graph.output_node().args[0]
        seen.append(scale.meta["example_value"].stride())
        return graph

    def scales(x):
        return qgen.quantize(x, "fp8_group128", scale_layout="tma_aligned").scale

    assert [compiled(scales, backend=spy)(randn(5, 256)).stride()] == seen == [(1, 8)]


def test_inductor_keeps_every_rounding():
    def both_ways(x, bound):
        q = qgen.quantize(x * 2, "fp8_group128", scale_layout="tma_aligned", scale_ub=bound)
        return q.scale, qgen.dequantize(qgen.requantize(q, "ct_int8_channel"), torch.bfloat16)

    arguments = randn(5, 256), torch.tensor([3.0], device=DEVICE)
    for found, expected in zip(
        compiled(both_ways, backend="inductor")(*arguments), both_ways(*arguments), strict=True
    ):
        assert_same_bytes(found, expected)
        assert found.stride() == expected.stride()


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_group(size=64)", "gguf_q4_0", OWN], ids=str)
def test_quantized_tensors_cross_the_graphs_edge(scheme):
    x = randn(5, 256)
    q = compiled(lambda x: qgen.quantize(x, scheme))(x)
    assert_same_parts(q, qgen.quantize(x, scheme))
    assert_same_bytes(compiled(lambda q: qgen.dequantize(q))(q), qgen.dequantize(q))


def test_one_graph_serves_every_token_count():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def static(x):
        return qgen.dequantize(qgen.quantize(x, "fp8_group128", scale_layout="tma_aligned", scale=0.5))

    function = compiled(static, backend=count, dynamic=True)
    for rows in (3, 16, 129):
        assert_same_bytes(function(randn(rows, 256)), static(randn(rows, 256)))
    assert len(graphs) == 1


def test_the_callers_buffers_are_written_in_a_graph():
    def into(x, codes, scale, y):
        out = qgen.QuantizedTensor("int8_token", x.shape, codes=codes, scale=scale)
        qgen.dequantize(qgen.quantize(x, "int8_token", out=out), out=y)

    x, q = randn(5, 64), qgen.empty("int8_token", (5, 64), device=DEVICE)
    y = torch.empty_like(x)
    compiled(into)(x, q.codes, q.scale, y)
    assert_same_parts(q, qgen.quantize(x, "int8_token"))
    assert_same_bytes(y, qgen.dequantize(q, x.dtype))


def test_parameters_quantize_without_gradients(backend):
    def scales(weight):
        return qgen.quantize(weight, "fp8_group128", backend=backend).scale

    weight = torch.nn.Parameter(randn(4, 128))
    assert not scales(weight).requires_grad and not compiled(scales)(weight).requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "given"), [("fp8_tensor", {}), ("int8_tensor", {"scale": 0.03}), ("nvfp4", {})]
)
def test_a_replay_equals_an_eager_call(name, given, backend):
    x, graph = randn(3, 2, 16, 256).transpose(0, 1), torch.cuda.CUDAGraph()
    if backend == "torch":  # its tables reach the device at first use
        qgen.dequantize(qgen.quantize(x, name, backend=backend, **given), backend=backend)
    with torch.cuda.graph(graph):
        q = qgen.quantize(x, name, backend=backend, **given)
        y = qgen.dequantize(q, backend=backend)
    for factor in (50, 0.001):
        x *= factor
        graph.replay()
        assert_same_parts(q, qgen.quantize(x, name, backend="torch", **given))
        assert_same_bytes(y, qgen.dequantize(q, backend="torch"))


@pytest.mark.gpu
def test_kernels_wait_their_turn_on_the_callers_stream(kernels):
    source, x = randn(512, 1024), torch.zeros(512, 1024, dtype=torch.bfloat16, device=DEVICE)
    expected = qgen.quantize(source, "fp8_tensor", backend=kernels)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        q = qgen.quantize(x.copy_(source), "fp8_tensor", backend=kernels)
    torch.cuda.synchronize()
    assert_same_parts(q, expected)


@pytest.mark.gpu
def test_a_chain_of_dependent_launches_equals_the_reference(kernels):
    def chain(x, backend):
        for name in ("fp8_tensor", "int8_token", "nvfp4", "fp8_column") * 10:
            qgen.dequantize(qgen.quantize(x, name, backend=backend), backend=backend, out=x)
        return x

    x, graph = randn(300, 2048), torch.cuda.CUDAGraph()
    expected = chain(x.clone(), "torch")
    with torch.cuda.graph(graph):
        chain(x, kernels)
    graph.replay()
    assert_same_bytes(x, expected)


@pytest.mark.gpu
def test_threads_share_a_plan(kernels):
    inputs = [randn(8, 256, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: qgen.quantize(x, "fp8_token", backend=kernels), inputs))
    for x, q in zip(inputs, found, strict=True):
        assert_same_parts(q, qgen.quantize(x, "fp8_token", backend="torch"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_off_the_current_device(kernels):
    x = randn(8, 256)
    q = qgen.quantize(x.to("cuda:1"), "fp8_tensor", backend=kernels)
    assert q.device.index == 1
    assert_same_parts(q, qgen.quantize(x, "fp8_tensor", backend=kernels))
