"""Weight preparation against each peer's formula, element by element."""

import itertools

import pytest
import torch

import qgen
from qgen import experts
from tests.support import DEVICE, assert_same_bytes, normal

FP8 = torch.float8_e4m3fn


def test_gate_and_up_are_requantized_to_the_larger_scale():
    codes, scale = (normal(2, 6, 32) * 90).to(FP8), torch.tensor([[0.3, 0.07], [0.011, 0.5]], device=DEVICE)
    before, q = codes.clone(), experts.merge_gate_up(codes, scale)
    largest = scale.amax(1)[:, None, None]
    through = (codes.float() * scale.repeat_interleave(3, 1)[..., None]).half().float()
    assert_same_bytes(q.codes, (through / largest).clamp(-448, 448).to(FP8))
    assert_same_bytes(q.scale, largest)
    assert_same_bytes(codes, before)


def test_input_scales_collapse_to_their_maximum():
    assert experts.collapse_input_scales(torch.tensor([[1, 3], [2, 0.5]]).half()).tolist() == [3]
    with pytest.raises(ValueError, match="per tensor"):
        experts.collapse_input_scales(torch.ones(4, 128))


def test_fnuz_keeps_the_values_and_doubles_the_input_scale_once():
    q = qgen.quantize(normal(2, 4, 32), "fp8_expert", arch="sm90")
    converted, scale = experts.for_fnuz(*experts.for_fnuz(q, torch.tensor([0.25])))
    assert converted.codes.dtype == torch.float8_e4m3fnuz and scale.tolist() == [0.5]
    assert torch.equal(qgen.dequantize(converted), qgen.dequantize(q))


@pytest.mark.parametrize("halves", [1, 2])
def test_int4_words_and_their_two_levels_of_scale(halves):
    numbers, rows = torch.randint(-8, 8, (2, 4, 16)), torch.rand(2, 4)
    whole = torch.tensor([[0.3, 0.7], [0.9, 0.1]])[:, :halves]
    nibbles = numbers.view(2, 4, 2, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]] & 0xF
    words = (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.uint32)
    folded = rows.clone()
    for expert, half in itertools.product(range(2), range(halves)):
        own, largest = folded[expert].view(halves, -1)[half], whole[expert].max()
        own.mul_(whole[expert, half] / largest).mul_(largest)
    assert_same_bytes(experts.fold_int4_scales(whole.squeeze(1), rows), folded)
    q = experts.from_int4_words(words, whole.squeeze(1), rows)
    assert torch.equal(qgen.dequantize(q), numbers * folded[..., None])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.uint32])
def test_the_tile_shuffle(dtype):
    x, v = torch.randint(0, 200, (2, 32, 64)), 16 // dtype.itemsize
    n, k = torch.meshgrid(torch.arange(32), torch.arange(64), indexing="ij")
    found = experts.shuffle_tiles(x.to(dtype))
    assert found.shape == x.shape and found.dtype == dtype
    assert torch.equal(
        found.long().flatten(1)[:, ((n // 16 * (64 // v) + k // v) * 16 + n % 16) * v + k % v], x
    )


@pytest.mark.parametrize("gated", [False, True])
def test_the_nvfp4_shuffle(gated):
    q = qgen.quantize(normal(2, 256, 96), "nvfp4")
    order = list(range(256))
    if gated:
        order = order[128:] + order[:128]
        order = [order[j // 2 + j % 2 * 128] for j in range(256)]
    order = [order[32 * (d // 32) + 4 * (d % 8) + d % 32 // 8] for d in range(256)]
    found = experts.shuffle_nvfp4(q, gated)
    assert_same_bytes(found.codes, q.codes[:, order])
    r, c = torch.meshgrid(torch.arange(256), torch.arange(6), indexing="ij")
    places = (r // 128 * 2 + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    assert torch.equal(
        found.scale.view(torch.uint8).flatten(1)[:, places], q.scale.view(torch.uint8)[:, order]
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: experts.merge_gate_up(torch.ones(2, 6, 8).to(FP8), torch.ones(2, 3)),
            r"scale \[experts, 2\]",
        ),
        (lambda: experts.fold_int4_scales(torch.ones(3), torch.ones(2, 4)), "tensor_scale must be"),
        (lambda: experts.shuffle_tiles(torch.ones(16, 16)), "multiple of 16"),
        (lambda: experts.shuffle_nvfp4(qgen.empty("nvfp4", (2, 64, 32)), True), "128 rows"),
        (lambda: experts.shuffle_nvfp4(qgen.empty("fp8_block128", (128, 32)), True), "cannot move alone"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call()
