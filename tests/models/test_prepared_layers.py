"""Layers prepare their weights by themselves, and behave as if they had not."""

import copy
import pickle

import pytest
import torch

import qgen
from qgen.nn import holder
from tests.matmul.formats import weights
from tests.matmul.support import assert_matmul
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, assert_same_parts, normal


@pytest.fixture(autouse=True)
def the_cpu_gains_too(monkeypatch):
    if not HAS_GPU:
        gains = holder.gains
        monkeypatch.setattr(
            holder, "gains", lambda q, a: q.device.type == "cpu" and gains(q, a, "cuda", "sm90")
        )


def linear(name="nvfp4", seed=1, **options):
    return qgen.QuantizedLinear(q := weights(name, 48, 256, seed=seed), **options), q


def is_prepared(layer):
    return isinstance(layer.quantized_weight, qgen.PreparedTensor)


def assert_holds(layer, q):
    x = normal(3, 256)
    assert_matmul(layer(x), x, q, 0.004)
    assert is_prepared(layer)
    assert_same_parts(layer.quantized_weight.unpacked(), q)


def test_it_holds_one_copy_and_its_state_is_as_stored():
    layer, q = linear()
    assert_holds(layer, q)
    assert sum(each.nbytes for each in layer.buffers()) < 1.1 * q.nbytes
    state = layer.state_dict()
    assert set(state) == {"weight_scheme", *(f"weight_{part}" for part in q.parts)}
    for part, x in q.parts.items():
        assert_same_bytes(state[f"weight_{part}"], x)
        assert_same_bytes(getattr(layer, f"weight_{part}").clone(), x)
    assert_same_bytes(layer.weight.clone(), qgen.dequantize(q, torch.bfloat16))
    for twin in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        layer.half().bfloat16(),
        layer.cpu().to(DEVICE),
    ):
        assert_holds(twin, q)


def load(layer, q):
    layer.load_state_dict(qgen.QuantizedLinear(q).state_dict())


def copy_parts(layer, q):
    for part, x in q.parts.items():
        getattr(layer, f"weight_{part}").copy_(x)


def write_values(layer, q):
    layer.weight = qgen.dequantize(q)


@pytest.mark.parametrize("write", [load, copy_parts, write_values])
def test_it_takes_new_weights_in_place(write):
    (layer, _), q, x = linear("mxfp4"), weights("mxfp4", 48, 256, seed=7), normal(3, 256)
    layer(x)
    addresses, graph = (
        [each.data_ptr() for each in layer.buffers() if each.ndim > 1],
        HAS_GPU and torch.cuda.CUDAGraph(),
    )
    if graph:
        with torch.cuda.graph(graph):
            found = layer(x)
    write(layer, q)
    assert_holds(layer, q)
    assert addresses == [each.data_ptr() for each in layer.buffers() if each.ndim > 1]
    if graph:
        graph.replay()
        assert_same_bytes(found, layer(x))


def test_it_takes_assigned_parts_and_is_filled_from_the_meta_device():
    (layer, _), (source, q) = linear(), linear(seed=7)
    for part, x in q.parts.items():
        setattr(layer, f"weight_{part}", x)
    assert_holds(layer, q)
    assert "weight_codes" in dict(layer.to("meta").named_buffers())
    layer.load_state_dict(source.state_dict(), assign=True)
    assert_holds(layer, q)


def test_a_refused_state_changes_nothing():
    layer, q = linear()
    with pytest.raises(RuntimeError, match="same schemes"):
        layer.load_state_dict(linear("mxfp4")[0].state_dict())
    assert_holds(layer, q)


def test_it_is_unpacked_for_activations_that_multiply_it_as_stored():
    layer, _ = linear("int8_token")
    assert is_prepared(layer)
    layer.activations = "int8_token"
    layer(normal(3, 256))
    assert not is_prepared(layer)


def test_gradients_and_graphs():
    (layer, q), x = linear(), normal(3, 256).requires_grad_()
    layer(x).sum().backward()
    assert_matmul(x.grad, torch.ones(3, 48, device=DEVICE), qgen.dequantize(q).T, 0.004)
    with torch.no_grad():
        assert_same_bytes(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def experts():
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    hidden, inner = (2048, 1024) if HAS_GPU else (128, 128)
    with torch.device("meta"):
        plain = Qwen3MoeExperts(
            Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=inner, num_experts=64)
        )
    stored = {
        name: qgen.quantize(normal(*p.shape) / 16, "int4_group128").to("cpu")
        for name, p in plain.named_parameters()
    }
    return qgen.QuantizedExperts(plain, stored), stored


def test_experts():
    layer, stored = experts()
    x, ids = normal(5, stored["down_proj"].shape[1]), torch.arange(10, device=DEVICE).view(5, 2) * 6
    routes, pair = normal(5, 2).softmax(-1), [q.to(DEVICE) for q in stored.values()]
    found, expected = layer.to(DEVICE)(x, ids, routes), qgen.moe(x, *pair, routes, ids, backend="torch")
    assert all(isinstance(q, qgen.PreparedTensor) for q in layer.quantized_weights.values())
    assert (found - expected).float().norm() <= 0.008 * expected.float().norm()
    assert_same_bytes(layer.state_dict()["down_proj_codes"].cpu(), stored["down_proj"].codes)


@pytest.mark.gpu
def test_preparing_experts_never_holds_two_copies():
    layer, stored = experts()
    size, before = sum(q.nbytes for q in stored.values()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer.cuda()
    assert torch.cuda.memory_allocated() - before < 1.05 * size
    assert torch.cuda.max_memory_allocated() - before < 1.4 * size
