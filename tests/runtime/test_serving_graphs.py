"""Fused ops and caches under torch.compile and in CUDA graphs."""

import pytest
import torch

import qgen
from qgen import kv
from qgen.compat import longlive, vllm
from tests.support import DEVICE, assert_same_bytes, randn

GATE = qgen.parse_spec("producer relu_mul { value = input_dtype(max(gate, 0) * up) }").producers["relu_mul"]


def norm(x, state, **options):
    q = qgen.rms_norm_quantize(
        x, x[0, 0], "fp8_group128", residual=state, scale_layout="tma_aligned", **options
    )
    return q.codes, q.scale


def gate(x, state, **options):
    codes, counts = state.view(torch.int8)[..., :64], torch.full((4,), 1, device=x.device)
    out = qgen.QuantizedTensor(
        "int8_tensor", (4, 2, 64), codes=codes, scale=x.new_empty(1, dtype=torch.float32)
    )
    return [
        qgen.gated_quantize(x, "int8_tensor", activation=GATE, valid_rows=counts, out=out, **options).scale
    ]


def paged(x, state, **options):
    caches = [
        qgen.QuantizedTensor(
            "int8_tensor", (2, 2, 2, 128), codes=codes.view(2, 2, 2, 128), scale=x[0, 0, :1].float()
        )
        for codes in state.view(torch.int8).view(2, 4, 2, 128).unbind()
    ]
    slots = torch.arange(4, device=x.device) - 1
    kv.store(x, x * 2, *caches, slots, **options)
    return kv.gather(*caches, slots[None, 1:3], dtype=torch.float16, **options)


def mla(x, state, **options):
    cache = qgen.QuantizedTensor(
        "fp8_ds_mla", (1, 2, 512), codes=state.view(torch.uint8).view(-1)[:1312].view(1, 2, 656)
    )
    slots = torch.arange(2, device=x.device)
    kv.store_mla(x.view(2, 512), x[0, :, :64], cache, slots, **options)
    return [kv.gather_mla(cache, slots[None, :1], **options)]


def chunks(x, state, **options):
    return [
        kv.dequantize_chunks([qgen.quantize(each, "nvfp4") for each in x.unbind()], torch.bfloat16, **options)
    ]


def drop_ins(x, state, **_):
    codes, scale = vllm.rms_norm_dynamic_per_token_quant(x, x[0, 0], 1e-6, torch.int8, residual=state)
    caches = x.new_zeros((2, 1, 4, 2, 128), dtype=torch.uint8)
    vllm.reshape_and_cache_flash(
        x, x, caches[0], caches[1], torch.arange(4, device=x.device), "fp8", scale[0], scale[1]
    )
    rows, ones = caches.view(2, 16, 64), x.new_full((512,), 0x38, dtype=torch.uint8).repeat(2)
    options = {"num_heads": 4, "block_token_size": 4, "dtype": torch.float32, "scale_rule": "mse"}
    return codes, longlive.dequantize_kv_cache_fp4(list(rows.unbind()), [ones] * 2, [scale] * 2, **options)


STEPS = [norm, gate, paged, mla, chunks, drop_ins]


def assert_same_effects(run, step, x, state, **options):
    expected_state = state.clone()
    expected = step(x, expected_state, **options)
    for found, wanted in zip(run(), expected, strict=True):
        assert_same_bytes(found, wanted)
    assert_same_bytes(state, expected_state)


@pytest.mark.parametrize(("step", "compiler"), [*((step, "aot_eager") for step in STEPS), (norm, "inductor")])
def test_fullgraph(step, compiler):
    torch.compiler.reset()
    x, state = randn(4, 2, 128), randn(4, 2, 128, seed=1)
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    assert_same_effects(lambda: compiled(x, state), step, x, state)


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
def test_a_replay_equals_an_eager_call(step, backend):
    x, state, graph = randn(4, 2, 128), randn(4, 2, 128, seed=1), torch.cuda.CUDAGraph()
    step(x, state, backend=backend)
    with torch.cuda.graph(graph):
        results = step(x, state, backend=backend)
    x.copy_(randn(4, 2, 128, seed=2))
    assert_same_effects(lambda: graph.replay() or results, step, x, state, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["store", "gather", "store_mla", "chunks"])
def test_one_launch(op, kernels):
    x, slots = randn(4, 2, 128), torch.arange(4, device=DEVICE)
    caches = [kv.allocate("nvfp4", (2, 2, 2, 128), device=DEVICE) for _ in range(2)]
    entries, latent = kv.allocate("fp8_ds_mla", (2, 2, 512), device=DEVICE), randn(4, 576)
    calls = {
        "store": lambda: kv.store(x, x, *caches, slots, backend=kernels),
        "gather": lambda: kv.gather(*caches, slots[None], backend=kernels),
        "store_mla": lambda: kv.store_mla(latent[:, :512], latent[:, 512:], entries, slots, backend=kernels),
        "chunks": lambda: kv.dequantize_chunks(caches * 4, backend=kernels),
    }
    calls[op]()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        calls[op]()
    from cuda.bindings import driver

    assert driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))[2] == 1
