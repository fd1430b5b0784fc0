"""What every op owes autograd, the compiler and tensor subclasses."""

import threading

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.two_tensor import TwoTensor

import qgen
from qgen import kv
from qgen.compat import vllm
from qgen.runtime.core import archs, arithmetic
from qgen.runtime.kernels.gemm import reference
from tests.processes import output, python
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn

SLOTS = torch.arange(4, device=DEVICE)
ROUTES = torch.ones(4, 1, device=DEVICE), SLOTS[:, None] % 2


def int8(*shape):
    return qgen.quantize(randn(*shape), "int8_token")


def as_codes(y):
    return qgen.QuantizedTensor("int8_token", (4, 128), codes=y.view(torch.int8), scale=randn(4, 1).float())


WRITERS = {
    "dequantize": lambda y, **o: qgen.dequantize(int8(4, 64), out=y, **o),
    "quantize": lambda y, **o: qgen.quantize(randn(4, 128), "int8_token", out=as_codes(y), **o),
    "requantize": lambda y, **o: qgen.requantize(int8(4, 128), "int8_token", out=as_codes(y), **o),
    "residual": lambda y, **o: qgen.rms_norm_quantize(randn(4, 64), None, "int8_token", residual=y, **o),
    "matmul": lambda y, **_: qgen.matmul(randn(4, 32), int8(64, 32), out=y),
    "grouped": lambda y, **_: qgen.grouped_matmul(randn(4, 32), int8(2, 64, 32), SLOTS[1:3], out=y),
    "moe": lambda y, **_: qgen.moe(y, int8(2, 64, 64), int8(2, 64, 32), *ROUTES, inplace=True),
    "store": lambda y, **o: kv.store(*[randn(4, 1, 32)] * 2, *y.view(2, 1, 4, 1, 32).unbind(), SLOTS, **o),
    "store_mla": lambda y, **o: kv.store_mla(randn(4, 32), randn(4, 32), y[None], SLOTS, **o),
    "gather_mla": lambda y, **o: kv.gather_mla(randn(1, 4, 64), SLOTS[None, :1], out=y[None], **o),
    "chunks": lambda y, **o: kv.dequantize_chunks([int8(2, 64)] * 2, out=y, **o),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_gradient_never_reads_overwritten_values(name, backend):
    weight, y = randn(4, 64).requires_grad_(), randn(4, 64)
    loss = (weight * y).sum()
    WRITERS[name](y, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["dequantize", "residual", "matmul", "moe"])
def test_a_gradient_never_passes_through_overwritten_values(name):
    leaf = randn(4, 64).requires_grad_()
    WRITERS[name](y := leaf * 2)
    with pytest.raises(RuntimeError, match="overwrites it"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="leaf"):
        WRITERS[name](leaf)
    assert_same_bytes(leaf, randn(4, 64))


def test_a_subclass_without_storage_is_refused_even_after_a_plain_call(backend):
    x, q, scale = randn(4, 64), int8(4, 64), randn(1).float()
    calls = [
        lambda wrap: qgen.quantize(wrap(x), "int8_token", backend=backend),
        lambda wrap: qgen.quantize(x, "int8_tensor", scale=wrap(scale), backend=backend),
        lambda wrap: qgen.rms_norm_quantize(x, wrap(x[0]), "int8_token", backend=backend),
        lambda wrap: qgen.dequantize(q, out=wrap(x.clone()), backend=backend),
        lambda wrap: qgen.QuantizedTensor("int8_token", x.shape, codes=wrap(q.codes), scale=q.scale),
        lambda wrap: qgen.matmul(wrap(x), q),
        lambda wrap: qgen.matmul(x, q, wrap(x[0, :4])),
        lambda wrap: kv.store_mla(x[:, :32], x[:, 32:], wrap(x[None].clone()), SLOTS, backend=backend),
    ]
    for call in calls:
        call(lambda tensor: tensor)
        with pytest.raises(TypeError, match="TwoTensor"):
            call(lambda tensor: TwoTensor(tensor, tensor))


def test_eager_calls_work_while_another_thread_compiles():
    x, found = randn(4, 64), []

    def compiler(graph, inputs):
        thread = threading.Thread(target=lambda: found.append(qgen.quantize(x, "int8_token")))
        thread.start(), thread.join()
        return graph

    torch.compile(lambda x: x + 1, backend=compiler)(x)
    assert_same_parts(found[0], qgen.quantize(x, "int8_token"))


def test_a_frozen_weight_is_quantized_as_the_graph_compiles():
    layer, x = torch.nn.Linear(64, 8, device=DEVICE), randn(4, 64).float()

    def run(x):
        return qgen.matmul(x, qgen.quantize(layer.weight, "int8_token"))

    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        assert_same_bytes(torch.compile(run, fullgraph=True)(x), run(x))


def test_an_unbacked_batch_size_compiles():
    weights, gain = qgen.quantize(randn(8, 128), "fp8_block128"), randn(128)

    def run(x):
        q = qgen.rms_norm_quantize(x, gain, "fp8_group128", scale_layout="tma_aligned")
        return qgen.matmul(q, weights), qgen.dequantize(
            qgen.quantize(x, "nvfp4", scale_layout="swizzled_128x4")
        )

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for rows in (4, 1, 9):
        torch._dynamo.decorators.mark_unbacked(x := randn(rows, 128), 0)
        for found, expected in zip(compiled(x), run(x), strict=True):
            assert_same_bytes(found, expected)


def test_a_compiled_op_writes_the_callers_buffers_without_copying_them():
    def zeros(*shape, dtype=torch.uint8):
        return torch.zeros(shape, dtype=dtype, device=DEVICE)

    def run(x, pair, cache, entries, scales, one):
        vllm.reshape_and_cache_flash(x[:, None], x[:, None], *pair.unbind(), SLOTS, "fp8", one, one)
        vllm.concat_and_cache_mla(x[:, :256], x[:, 256:], cache, SLOTS, "fp8_e5m2", one)
        vllm.concat_and_cache_mla(x, x[:, :64], entries, SLOTS, "fp8_ds_mla", one)
        vllm.silu_and_mul_nvfp4_quant(codes := zeros(4, 128), scales, x, one)
        return codes

    def state():
        fp8 = zeros(37, 2, 656, dtype=torch.float8_e4m3fn)
        return zeros(2, 37, 2, 1, 512), zeros(37, 2, 512), fp8, zeros(128, 4, dtype=torch.int32)

    x, one, found, expected = randn(4, 512), torch.ones(1, device=DEVICE), state(), state()
    codes, [source] = run_and_get_code(torch.compile(run, fullgraph=True), x, *found, one)
    for each, wanted in zip((codes, *found), (run(x, *expected, one), *expected), strict=True):
        assert_same_bytes(each, wanted)
    allocations = [line for line in source.splitlines() if "= empty_strided" in line and "((" in line]
    assert not [line for line in allocations if "37" in line or "int32" in line]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_in_a_process_that_never_saw_its_spec(tmp_path, strict):
    spec = qgen.parse_spec("""
        scheme five { dtype = int5; granularity = group(32); scale_rule = absmax }
        producer relu { value = max(x, 0) }""")
    five, relu = spec["five"], spec.producers["relu"]

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return qgen.matmul(qgen.fused_quantize(x, relu, five), qgen.quantize(w, "fp8_group(size=16)"))

    inputs = randn(4, 64), randn(8, 64)
    program = torch.export.export(
        Model(), inputs, dynamic_shapes=({0: torch.export.Dim("m")}, None), strict=strict
    )
    assert "torch.ops.qgen.matmul" in str(program)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((inputs := (randn(7, 64), inputs[1]), Model()(*inputs)), tmp_path / "data.pt")
    code = f"""
        import qgen, torch
        inputs, expected = torch.load("{tmp_path}/data.pt")
        print(torch.equal(torch.export.load("{tmp_path}/model.pt2").module()(*inputs), expected))"""
    assert output(python(code)) == "True\n"


def test_a_producers_text_rebuilds_it():
    for producer in map(qgen.producer, qgen.producers()):
        again = qgen.parse_spec(producer.text).producers[producer.name]
        assert (again.text, again.inputs) == (producer.text, producer.inputs)


def test_a_device_without_float64_multiplies_in_fp32(monkeypatch):
    assert not archs.has_float64(torch.device("mps"))
    x, q = randn(4, 64).float(), int8(8, 64)
    exact, gated = qgen.matmul(x, q, backend="torch"), qgen.gated_quantize(x, "int8_token", backend="torch")
    for module in (reference, arithmetic):
        monkeypatch.setattr(module, "has_float64", lambda device: False)
    assert reference.values_of(q).dtype == torch.float32
    assert (qgen.matmul(x, q, backend="torch") - exact).norm() < 1e-6 * exact.norm()
    assert_same_parts(qgen.gated_quantize(x, "int8_token", backend="torch"), gated)
