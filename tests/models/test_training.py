"""`TrainingLinear` against products of operands that are quantized one by one."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qgen
from tests.processes import output, python
from tests.support import DEVICE, assert_same_bytes, error, normal, values

recipes = pytest.mark.parametrize("recipe", ["deepseek", "nvfp4"])


def layer_of(recipe="deepseek", dtype=torch.bfloat16, **schemes):
    torch.manual_seed(0)
    return qgen.TrainingLinear(256, 128, device=DEVICE, dtype=dtype, recipe=recipe, **schemes)


def step(layer, x, gradient, run=None, seed=0):
    """The output, and the gradients of the input, the weight and the bias."""
    torch.manual_seed(seed)
    x = x.clone().requires_grad_()
    y = (layer if run is None else run)(x)
    return y.detach(), *torch.autograd.grad(y, (x, *layer.parameters()), gradient)


def test_each_product_has_its_schemes():
    pairs = ("int8_token", "int4_group128"), ("mxfp8", "fp8_tensor"), (None, "mxfp4_hadamard")
    layer = layer_of(dtype=torch.float32, output=pairs[0], grad_input=pairs[1], grad_weight=pairs[2])
    x, gradient, weight = normal(64, 256).float(), normal(64, 128, seed=1).float(), layer.weight.detach()
    operands = (x, weight), (gradient, weight.T), (gradient.T, x.T)
    expected = []
    for pair, names in zip(operands, pairs, strict=True):
        a, b = (values(qgen.quantize(v, n) if n else v) for v, n in zip(pair, names, strict=True))
        expected.append(a @ b.T)
    expected[0] += layer.bias.detach()
    for found, wanted in zip(step(layer, x, gradient), [*expected, gradient.double().sum(0)], strict=True):
        assert error(found, wanted) < 4e-3  # kernels may decode to bf16


@pytest.mark.parametrize(("recipe", "bound"), [("deepseek", 0.05), ("nvfp4", 0.2)])
def test_autocast_keeps_the_master_weights(recipe, bound):
    layer = layer_of(recipe, torch.float32)
    x, gradient = normal(2, 64, 256).float(), normal(2, 64, 128, seed=1)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = step(layer, x, gradient)
    expected = step(layer, x, gradient.float(), lambda x: nn.functional.linear(x, layer.weight, layer.bias))
    assert [each.dtype for each in found] == [torch.bfloat16] + [torch.float32] * 3
    assert max(map(error, found, expected)) < bound


@recipes
def test_17_tokens_are_as_if_padded(recipe):
    layer, x, gradient = layer_of(recipe), normal(17, 256), normal(17, 128, seed=1)
    y, of_x, *others = step(layer, *(nn.functional.pad(each, (0, 0, 0, 15)) for each in (x, gradient)))
    for found, expected in zip(step(layer, x, gradient), (y[:17], of_x[:17], *others), strict=True):
        assert_same_bytes(found, expected)


@recipes
def test_a_recomputed_forward_changes_nothing(recipe):
    layer, x, gradient = layer_of(recipe), normal(32, 256), normal(32, 128, seed=1)
    for seed in range(2):
        again = step(layer, x, gradient, lambda x: checkpoint(layer, x, use_reentrant=False), seed)
        for found, expected in zip(again, step(layer, x, gradient, seed=seed), strict=True):
            assert_same_bytes(found, expected)


def test_random_bits_are_not_reused():
    layers = [layer_of(grad_input=("nvfp4_stochastic", None)) for _ in range(2)]
    x, gradient = normal(16, 256).requires_grad_(), normal(16, 128, seed=1)
    found = [torch.autograd.grad(layer(x), x, gradient)[0].double() for _ in range(8) for layer in layers]
    exact = gradient.double() @ layers[0].weight.detach().double()
    assert len(torch.stack(found).unique(dim=0)) == 16
    assert error(sum(found) / 16, exact) < 0.3 * error(found[0], exact)  # a quarter, without bias


@recipes
def test_under_torch_compile(recipe):
    layer, x, gradient = layer_of(recipe), normal(32, 256), normal(32, 128, seed=1)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for found, expected in zip(step(layer, x, gradient, compiled), step(layer, x, gradient), strict=True):
        assert_same_bytes(found, expected)


def test_frozen_weights_and_no_tokens():
    layer, x = layer_of(), normal(5, 256).requires_grad_()
    layer(x[:0]).sum().backward()
    assert not layer.weight.grad.any()
    expected = step(layer, x.detach(), normal(5, 128))[1]
    assert_same_bytes(torch.autograd.grad(layer.requires_grad_(False)(x), x, normal(5, 128))[0], expected)


def test_bad_schemes_are_refused():
    with pytest.raises(ValueError, match="recipe must be one of deepseek, nvfp4"):
        layer_of("fp8")
    with pytest.raises(ValueError, match="output cannot use longlive_nvfp4"):
        layer_of(output=("longlive_nvfp4", None))
    with pytest.raises(TypeError, match="pair of schemes"):
        layer_of(grad_input="mxfp8")


FSDP = """
    import copy, torch, torch.distributed as dist, qgen
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method="file://{meeting}", rank={rank}, world_size=2)
    torch.manual_seed(0)
    whole = torch.nn.Sequential(qgen.TrainingLinear(128, 256), qgen.TrainingLinear(256, 128))
    sharded, batches = copy.deepcopy(whole), torch.randn(2, 32, 128)
    for module in (*sharded, sharded):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    sharded(batches[{rank}]).square().mean().backward()
    for batch in batches:
        whole(batch).square().mean().backward()
    for own, expected in zip(sharded.parameters(), whole.parameters()):
        torch.testing.assert_close(own.grad.full_tensor(), expected.grad / 2, rtol=1e-6, atol=0)
        print(own.to_local().numel() / expected.numel())
    dist.destroy_process_group()
"""


def test_fsdp2_on_two_ranks(tmp_path):
    ranks = [python(FSDP.format(meeting=tmp_path / "meeting", rank=rank)) for rank in range(2)]
    assert [output(rank).split()[-4:] for rank in ranks] == [["0.5"] * 4] * 2
