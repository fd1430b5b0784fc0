"""Rotation, stochastic rounding, loops, columns, indices, powers, codebooks and base 3: what each means."""

import pytest
import torch

import qgen
from tests.kernels.data import check_dequantize, check_quantize, edge_rows
from tests.kernels.features import NAMES, SPEC, book, given_for
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, error, normal, randn


def restored(x, name, **given):
    return qgen.dequantize(qgen.quantize(x, SPEC[name], backend="torch", **given), backend="torch")


def sylvester(size):
    matrix = torch.ones(1, 1, dtype=torch.float64, device=DEVICE)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix / size**0.5


@pytest.mark.parametrize("name", NAMES)
def test_backends_agree(name, kernels):
    for x in (randn(2, 5, 512), edge_rows(512, finite=False)[:20].view(2, 10, 512), randn(3, 200).float()):
        q = check_quantize(x, SPEC[name], kernels, **given_for(name, x.shape))
        check_dequantize(q, kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_backends_agree_on_a_million_values(name, kernels):
    for x in (randn(520, 2048), randn(3, 20480, dtype=torch.float16)):
        check_dequantize(check_quantize(x, SPEC[name], kernels, **given_for(name, x.shape)), kernels)


@pytest.mark.parametrize("name", ["rotated(16)", "dithered(int4)", "clipped", "booked(tensor)"])
def test_a_fused_op_quantizes_its_values(name, kernels):
    doubled = qgen.parse_spec("producer doubled { value = 2 * x }").producers["doubled"]
    x, given = normal(5, 256), given_for(name, (5, 256))
    expected = qgen.quantize(2 * x, SPEC[name], backend="torch", **given)
    assert_same_parts(qgen.fused_quantize(x, doubled, SPEC[name], backend=kernels, **given), expected)


@pytest.mark.parametrize(
    ("source", "target"), [("rotated(16)", "rotated(64)"), ("booked(tensor)", "refitted")]
)
def test_requantize_equals_two_steps(source, target, kernels):
    q = qgen.quantize(normal(5, 256), SPEC[source], backend="torch", **given_for(source, (5, 256)))
    expected = qgen.quantize(qgen.dequantize(q, backend="torch"), SPEC[target], backend="torch")
    assert_same_parts(qgen.requantize(q, SPEC[target], backend=kernels), expected)


@pytest.mark.parametrize("size", [16, 32, 256])
def test_a_rotation_is_sylvesters_matrix(size):
    x, scheme = normal(4, 512), SPEC[f"rotated({size}, 5)"]
    signs = torch.tensor(scheme.variants[0].rotation.signs, device=DEVICE)
    expected = ((x.double().view(4, -1, size) * signs) @ sylvester(size)).view(4, 512)
    q = qgen.quantize(x, scheme, backend="torch")
    assert set(signs.tolist()) == {-1, 1}
    assert error(q.codes * q.scale.repeat_interleave(32, 1), expected) < 0.008  # INT8's own error is 0.005
    assert error(qgen.dequantize(q), x.double()) < 0.008


def test_a_rotation_reaches_the_last_rows(backend):
    x = normal(8193 if DEVICE.type == "cuda" or backend == "torch" else 129, 128)
    x[-1] = x[0]
    for part in qgen.quantize(x, "mxfp4_hadamard", backend=backend).parts.values():
        assert_same_bytes(part[-1], part[0])


@pytest.mark.parametrize("format", ["int4", "e2m1", "e4m3", "nf4"])
def test_stochastic_rounding_is_unbiased(format):
    x = normal(1, 32).float().expand(8192, 32).contiguous()
    found, nearest = restored(x, f"dithered({format})", seed=1), restored(x, f"dithered({format})", seed=2)
    assert not torch.equal(found, nearest)
    assert max(len(column.unique()) for column in found.T) == 2
    # Four standard errors, and the 15 bits that each value takes.
    bound = 4 * found.std(0) / 8192**0.5 + x.abs().max() * 2.0**-15
    assert ((found.double().mean(0) - x[0]).abs() <= bound).all()


def test_a_seed_is_a_number_or_a_tensor(backend):
    x, seed = normal(3, 64), (1 << 40) + 5
    expected = qgen.quantize(x, "nvfp4_stochastic", seed=seed, backend="torch")
    found = qgen.quantize(x, "nvfp4_stochastic", seed=torch.tensor(seed, device=DEVICE), backend=backend)
    assert_same_parts(found, expected)
    assert not torch.equal(qgen.quantize(x, "nvfp4_stochastic", seed=5, backend=backend).codes, found.codes)
    with pytest.raises(TypeError, match="needs a seed"):
        qgen.quantize(x, "nvfp4_stochastic")
    with pytest.raises(TypeError, match="seed must be an integer"):
        qgen.quantize(x, "nvfp4_stochastic", seed=0.5)


@pytest.mark.gpu
def test_a_seed_tensor_in_a_graph(kernels):
    x, seed, graph = normal(64, 256), torch.tensor(0, device=DEVICE), torch.cuda.CUDAGraph()
    q = qgen.quantize(x, "nvfp4_stochastic", seed=seed, backend=kernels)
    with torch.cuda.graph(graph):
        qgen.quantize(x, "nvfp4_stochastic", seed=seed.add_(1), backend=kernels, out=q)
    for turn in (1, 2):
        graph.replay()
        assert_same_parts(q, qgen.quantize(x, "nvfp4_stochastic", seed=turn, backend="torch"))


def test_a_repeat_carries_its_value():
    x = normal(6, 32).float()
    step = x.abs().amax(1, keepdim=True) / 7
    for _ in range(5):
        level = (x / step).round().clamp(-8, 7)
        step = (x * level).sum(1, keepdim=True) / level.square().sum(1, keepdim=True)
    torch.testing.assert_close(qgen.quantize(x, SPEC["refitted"], backend="torch").scale, step)


def test_a_range_keeps_the_least_weighted_error():
    x, importance = normal(40, 32).float(), torch.linspace(0, 3, 32, device=DEVICE)
    steps = x.abs().amax(1, keepdim=True) * torch.linspace(0.5, 1, 6, device=DEVICE) / 7
    tried = (x[:, None] / steps[..., None]).round().clamp(-8, 7) * steps[..., None]
    best = ((tried - x[:, None]).square() * importance).sum(2).argmin(1, keepdim=True)
    q = qgen.quantize(x, SPEC["clipped"], backend="torch", importance=importance)
    assert len(best.unique()) > 2
    torch.testing.assert_close(q.scale, steps.gather(1, best))


def test_loops_are_not_written_out():
    text = "scheme s extends fp8_group128 {{ choose t in range(1, 2, {}) by sum(error); scale_rule = t }}"
    few, many = (qgen.parse_spec(text.format(step))["s"].variants[0].quantizer for step in (0.1, 0.001))
    assert len(few.statistics) == len(many.statistics)


def test_a_field_for_each_column():
    x, given = normal(16, 64).float(), given_for("smoothed", (16, 64))
    q = qgen.quantize(x, SPEC["smoothed"], backend="torch", **given)
    torch.testing.assert_close(q.smoothing.flatten(), given["activations"].rsqrt())
    smoothed = x / q.smoothing
    expected = (smoothed / (smoothed.abs().amax(1, keepdim=True) / 127)).round()
    assert (q.codes - expected).abs().max() <= 1 and (q.codes == expected).float().mean() > 0.99


def test_the_index_of_the_peak():
    x = normal(9, 64).float()
    x[0, [3, 7]] = torch.tensor([-9.0, 9.0], device=DEVICE)
    places = x.view(9, 2, 32).abs().argmax(2, keepdim=True)
    assert torch.equal(qgen.quantize(x, SPEC["mx_plus"], backend="torch").top, places[..., 0].byte())
    peaks, found = (each.view(9, 2, 32).gather(2, places) for each in (x, restored(x, "mx_plus")))
    assert ((found - peaks).abs() <= peaks.abs() / 16).all()


def test_logarithms_and_powers():
    x = randn(8, 64, dtype=torch.float32)
    top = x.abs().view(8, 2, 32).amax(2).repeat_interleave(32, 1).double()
    expected = x.sign() * top * ((8 * (x.abs() / top).log2()).round() / 8).exp2()
    torch.testing.assert_close(restored(x, "logarithmic"), expected.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["booked(tensor)", "booked(row, uint3)"])
def test_a_codebook_gives_the_nearest_entry(name):
    x, given = normal(6, 32).float(), given_for(name, (6, 32))
    top, entries = x.abs().amax(1, keepdim=True), given["book"].float().expand(6, -1)
    nearest = entries.gather(1, ((x / top)[..., None] - entries[:, None]).abs().argmin(2))
    assert_same_bytes(restored(x, name, **given), nearest * top)
    with pytest.raises(ValueError, match="entries per"):
        qgen.quantize(x, SPEC[name], book=book(5))


def test_five_ternary_codes_share_a_byte():
    x = normal(3, 80).float()
    q = qgen.quantize(x, SPEC["trits"], backend="torch")
    scale = x.view(3, 2, 40).abs().mean(2).half().float().repeat_interleave(40, 1)
    assert q.nbytes == 3 * 2 * (2 + 8)
    assert_same_bytes(qgen.dequantize(q) + 0, (x / scale).round().clamp(-1, 1) * scale + 0)


@pytest.mark.parametrize(
    "name", [name for name in qgen.schemes() if name.endswith(("_k", "iq4_nl", "iq4_xs"))]
)
def test_a_fit_never_divides_by_zero(name):
    x, nothing = normal(1, 256).float(), torch.zeros(256, device=DEVICE)
    plain, unweighted = (qgen.quantize(x, name, backend="torch", importance=w) for w in (None, nothing))
    assert error(qgen.dequantize(unweighted), x.double()) < 1.01 * error(qgen.dequantize(plain), x.double())
    for tiny in (x * 1e-20, torch.full_like(x, 1e-20), x * 0):
        assert qgen.dequantize(qgen.quantize(tiny, name, backend="torch")).abs().max() < 1e-19
