"""The expert layer. Its inputs are fp32 where it can, so that only a fault moves a value by a code."""

import pytest
import torch
import torch.nn.functional as F

import qgen
from qgen.experts import layer
from qgen.runtime.ops.moe import combine, permute
from tests.experts.oracle import each_choice, routing, weights
from tests.matmul.support import SPEC, on_hopper, tensor
from tests.support import DEVICE, HAS_GPU, assert_same_bytes, error, normal, values

CLOSE = 8e-3 if HAS_GPU else 1e-4
"""FP8 tensor cores move a few of the second product's codes by a step."""


def layer_of(stored, tokens=7, experts=3, hidden=160, inner=40, choices=2, dtype=torch.float32):
    scheme = SPEC[stored] if stored in SPEC else stored  # noqa: SIM401
    pair = [qgen.quantize(w, scheme) if stored else w.to(dtype) for w in weights(experts, hidden, inner)]
    return normal(tokens, hidden).to(dtype), *pair, *routing(tokens, experts, choices)


def expected(x, w13, w2, factors, ids, scheme=None, scales=(None, None), **options):
    def through(scale):
        return scheme and (lambda rows: values(qgen.quantize(rows, scheme, scale=scale, backend="torch")))

    return each_choice(x, values(w13), values(w2), factors, ids, map(through, scales), **options)


@pytest.mark.parametrize(
    ("stored", "scheme", "scales"),
    [
        ("fp8_expert", "fp8_tensor", (None, None)),
        ("fp8_expert", "fp8_tensor", (0.01, 0.02)),
        ("fp8_token", "fp8_token", (None, None)),
        ("fp8_block128", "fp8_group128", (None, None)),
        ("int8_token", "int8_token", (None, None)),
        ("int8_block128", "int8_group128", (None, None)),
        ("int4_row", "fp8_token", (None, None)),
        ("nvfp4", "mxfp4", (None, None)),
    ],
)
def test_quantized_activations(stored, scheme, scales, backend):
    arguments = layer_of(stored)
    found = qgen.moe(
        *arguments, input_scheme=scheme, w13_input_scale=scales[0], w2_input_scale=scales[1], backend=backend
    )
    assert error(found, expected(*arguments, scheme, scales).sum(1)) < CLOSE


@pytest.mark.parametrize("stored", [None, "int4_group128", "int8_token", "mxfp4", "own_table"])
def test_weights_alone(stored, backend):
    arguments = layer_of(stored, dtype=torch.float16)
    assert error(qgen.moe(*arguments, backend=backend), expected(*arguments).sum(1)) < 1e-3


@on_hopper
@pytest.mark.parametrize("on_input", [False, True])
def test_four_bit_experts_in_cuda(on_input):
    x, w13, w2, factors, ids = layer_of("nvfp4", tokens=20, inner=64, dtype=torch.float16)
    ids[3], factors[3] = -1, torch.nan
    found = qgen.moe(x, w13, w2, factors, ids, weight_on_input=on_input, backend="cuda", arch="sm90")
    assert error(found, expected(x, w13, w2, factors.nan_to_num(), ids, on_input=on_input).sum(1)) < 1e-3


def test_experts_beyond_32_bits_of_offset():
    """The memory between the experts is never touched, so it costs only addresses."""

    def far_apart(w):
        codes = torch.empty_strided(
            w.codes.shape, (2**30 + 2**20, *w.codes.stride()[1:]), dtype=torch.int8, device=DEVICE
        )
        return qgen.QuantizedTensor(w.scheme, w.shape, codes=codes.copy_(w.codes), scale=w.scale)

    x, w13, w2, *routes = layer_of("int8_token")
    found = qgen.moe(x, far_apart(w13), far_apart(w2), *routes, input_scheme="int8_token", backend="triton")
    assert error(found, expected(x, w13, w2, *routes, "int8_token").sum(1)) < CLOSE


def test_gelu_with_the_weight_on_the_input_and_no_sum(backend):
    arguments = layer_of("int8_token")
    found = qgen.moe(*arguments, activation="gelu", weight_on_input=True, no_combine=True, backend=backend)
    assert error(found, expected(*arguments, activation=F.gelu, on_input=True)) < CLOSE


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("strided", [False, True])
def test_in_place_with_leading_dimensions_and_in_chunks(choices, strided, monkeypatch):
    x, w13, w2, factors, ids = layer_of("mxfp8", tokens=6, choices=choices)
    whole = qgen.moe(x, w13, w2, factors, ids, input_scheme="fp8_token")
    monkeypatch.setattr(layer, "MOST_TOKENS", 4)
    own = (torch.cat([x, x], 1)[:, :160] if strided else x.clone()).view(2, 3, -1)
    routes = (each.view(2, 3, -1) for each in (factors, ids))
    assert qgen.moe(own, w13, w2, *routes, input_scheme="fp8_token", inplace=True) is own
    assert_same_bytes(own.reshape(6, -1), whole)


def test_ids_without_an_expert_add_nothing(backend):
    x, w13, w2, factors, _ = layer_of("fp8_expert", tokens=4)
    ids = tensor([[1, -1], [3, 1], [2**32 + 1, -(2**40)], [1, 1]], torch.int64)
    found = qgen.moe(x, w13, w2, factors, ids, input_scheme="fp8_tensor", no_combine=True, backend=backend)
    assert error(found, expected(x, w13, w2, factors, ids, "fp8_tensor")) < CLOSE
    assert not found[ids != 1].any()


def test_the_shares_of_expert_parallelism_add_up(backend):
    x, w13, w2, factors, ids = layer_of(None, experts=4, hidden=32, inner=16)
    shares = [
        qgen.moe(x, w13[own], w2[own], factors, ids, expert_map=tensor(places), backend=backend)
        for own, places in (([3, 0], [1, -1, -1, 0]), ([1, 2], [-1, 0, 1]))
    ]
    assert error(sum(shares), expected(x, w13, w2, factors, ids).sum(1)) < CLOSE


def test_all_tokens_on_one_expert(backend):
    x, w13, w2, factors, ids = layer_of("int8_token", tokens=40, experts=9, hidden=32, inner=16, choices=1)
    found = qgen.moe(x, w13, w2, factors, ids.fill_(8), backend=backend)
    assert error(found, expected(x, w13, w2, factors, ids).sum(1)) < CLOSE


def test_no_tokens(backend):
    assert qgen.moe(*layer_of("fp8_token", tokens=0), input_scheme="fp8_token", backend=backend).shape == (
        0,
        160,
    )


@pytest.mark.parametrize(
    ("tokens", "mapped", "shares"),
    [
        (341, True, 128),
        (342, True, 128),
        (342, False, 2),
        pytest.param(30000, False, 128, marks=pytest.mark.gpu),
    ],
)
def test_the_sort_is_stable(tokens, mapped, shares, backend, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("qgen.runtime.kernels.moe.triton.impl.MOST_SHARES", shares)
    ids, factors = torch.randint(-2, 9, (tokens, 3), device=DEVICE), torch.rand(tokens, 3, device=DEVICE)
    places = [4, -1, 0, 7, 1, 2]
    own = [(places[i] if 0 <= i < 6 else -1) if mapped else i for i in ids.flatten().tolist()]
    own = [i if 0 <= i < 5 else 5 for i in own]
    order = sorted(range(3 * tokens), key=own.__getitem__)
    found = permute(ids, factors, tensor(places) if mapped else None, 5, backend, None)
    assert found.counts.tolist() == [own.count(i) for i in range(5)] and found.assignments.tolist() == order
    assert found.tokens.tolist() == [pair // 3 for pair in order]
    assert_same_bytes(found.weights, factors.flatten()[order])


@pytest.mark.parametrize(("choices", "width"), [(2, 8), (11, 1032), (3, 12)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_token_s_results_are_rounded_once(choices, width, dtype, backend):
    each = torch.randint(-250, 250, (3, choices, width), device=DEVICE).to(dtype)
    combine(each, out := each.new_empty(3, 1, width), backend, None)
    assert_same_bytes(out, each.double().sum(1, keepdim=True).to(dtype))


@pytest.mark.parametrize("inplace", [False, True])
def test_fullgraph(inplace):
    x, w13, w2, factors, ids = layer_of("fp8_expert")

    def run(x):
        return qgen.moe(
            x, w13, w2, factors, ids, input_scheme="fp8_tensor", w2_input_scale=0.1, inplace=inplace
        )

    torch.compiler.reset()
    assert_same_bytes(torch.compile(run, fullgraph=True, backend="aot_eager")(x.clone()), run(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("stored", "scheme"), [("fp8_block128", "fp8_group128"), ("int4_group128", None)])
def test_a_graph_replays_with_other_routing_and_no_size_compiles(stored, scheme, caplog):
    x, w13, w2, factors, ids = layer_of(stored, 700, 8, 512, 256, dtype=torch.bfloat16)

    def run(tokens):
        return qgen.moe(x[:tokens], w13, w2, factors[:tokens], ids[:tokens], input_scheme=scheme)

    run(64)
    with caplog.at_level("INFO", "qgen"):
        for tokens in (1, 3, 129, 700):
            run(tokens)
    assert "compiling" not in caplog.text
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run(700)
    ids.copy_(routing(700, 8, 2, seed=5)[1])
    graph.replay()
    assert_same_bytes(found, run(700))


@pytest.mark.gpu
def test_more_than_two_billion_weights():
    x, w13, w2, factors, ids = layer_of("fp8_expert", 5, 1, 4096, 2048, 1, torch.bfloat16)
    large = [qgen.empty("fp8_expert", (129, *w.shape[1:]), device=DEVICE) for w in (w13, w2)]
    for q, last in zip(large, (w13, w2), strict=True):
        q.codes[-1:], q.scale[-1:] = last.codes, last.scale
    found = qgen.moe(x, *large, factors, ids + 128, input_scheme="fp8_token")
    alone = qgen.moe(x, w13, w2, factors, ids, input_scheme="fp8_token")
    # bf16 between the products moves some codes, so that the reference too is 0.023 from the oracle.
    assert error(found, expected(x, w13, w2, factors, ids, "fp8_token").sum(1)) < 0.03
    assert error(found, alone.double()) < 0.005


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"inplace": True, "no_combine": True}, ValueError, "exclude each other"),
        ({"w13_input_scale": 0.1}, ValueError, "needs an input_scheme"),
        ({"input_scheme": "fp8_token", "w2_input_scale": 0.1}, ValueError, "must be per tensor"),
        (
            {"input_scheme": "fp8_tensor", "w13_input_scale": torch.ones(3)},
            ValueError,
            "collapse_input_scales",
        ),
        ({"input_scheme": "fp8_block128"}, ValueError, "blocks of tokens"),
        ({"activation": "rms_norm"}, ValueError, "gated producer"),
        ({"w13": normal(3, 78, 160)}, ValueError, r"w13 must have shape \[3, 80, 160\]"),
        ({"x": normal(7, 128)}, ValueError, r"w2 must be \[experts, H, I\]"),
        ({"topk_weights": normal(7, 3)}, ValueError, r"\[7, 3\] and \[7, 2\]"),
        ({"topk_ids": normal(7, 2)}, TypeError, "int32 or int64"),
        ({"expert_map": [0, 1]}, TypeError, "expert_map must be a tensor"),
    ],
)
def test_bad_arguments(change, error, words):
    names = "x", "w13", "w2", "topk_weights", "topk_ids"
    with pytest.raises(error, match=words):
        qgen.moe(**dict(zip(names, layer_of("fp8_token"), strict=True)) | change)
