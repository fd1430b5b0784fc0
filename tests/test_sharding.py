"""Splitting and joining quantized tensors, and quantizing shards as the whole would be."""

import pytest
import torch
import torch.distributed as dist

import qgen
from tests.support import assert_same_bytes, assert_same_parts, randn


@pytest.mark.parametrize(("dim", "sizes"), [(0, [1, 2]), (1, 128), (-1, [128, 0, 172])])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("fp8_block128", "row_major"),
        ("int8_token_asym", "row_major"),
        ("fp8_head", "row_major"),
        ("fp8_column", "row_major"),
        ("nvfp4", "swizzled_128x4"),
        ("fp8_group128_ue8m0", "packed_ue8m0"),
        ("mxfp6_e2m3", "column_major"),
        ("gguf_q5_0", "row_major"),
    ],
)
def test_parts_hold_the_same_values_and_join_to_the_same_bytes(name, layout, dim, sizes):
    q = qgen.quantize(randn(3, 130, 300), name, scale_layout=layout)
    parts = qgen.split(q, sizes, dim)
    for part, expected in zip(parts, qgen.dequantize(q).split(sizes, dim), strict=True):
        assert_same_bytes(qgen.dequantize(part), expected)
    joined = qgen.cat(parts, dim)
    assert (joined.scheme, joined.scale_layout) == (q.scheme, layout)
    assert_same_parts(joined, q)


@pytest.mark.parametrize(
    ("name", "dim"),
    [
        ("nvfp4_4over6", 0),
        ("ct_nvfp4", 1),
        ("nvfp4", 2),
        ("fp8_tensor", 1),
        ("int8_token_asym", 2),
        ("fp8_head", 0),
    ],
)
def test_parts_with_scales_of_their_own_keep_them(name, dim):
    parts = [qgen.quantize(randn(2, 4, 32, seed=seed), name) for seed in range(3)]
    assert_same_bytes(
        qgen.dequantize(qgen.cat(parts, dim)), torch.cat(list(map(qgen.dequantize, parts)), dim)
    )


def of(name, *shape, seed=0):
    return qgen.quantize(randn(*shape, seed=seed), name)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: qgen.split(of("fp8_block128", 256, 8), 64), "64 lies within a block"),
        (lambda: qgen.split(of("int4_row", 2, 8), 3, 1), "multiples of 2"),
        (lambda: qgen.split(of("nf4", 4, 64), [1, 2]), "add up to 4"),
        (lambda: qgen.split(of("nf4", 4, 64), 1, 2), "no dimension 2"),
        (lambda: qgen.cat([of("nf4", 4, 32)] * 2, 1), "32 lies within a block"),
        (lambda: qgen.cat([of("nf4", 4, 64), of("mxfp4", 4, 64)]), "cannot join.*nf4.*mxfp4"),
        (lambda: qgen.cat([of("fp8_column", 4, 8, seed=seed) for seed in range(2)]), "no level holds"),
        (lambda: qgen.tensor_scales(randn(4, 8), "sglang_input_to_float8"), "more of the whole tensor"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def one_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).bfloat16() + 0.5
    for name, dim in (
        ("fp8_tensor", 0),
        ("int8_tensor_asym", 1),
        ("nvfp4_4over6", 1),
        ("ct_nvfp4", 0),
        ("mxfp4", 1),
    ):
        own, parts = x.chunk(2, dim)[rank], [None, None]
        q = qgen.quantize(own, name, **qgen.tensor_scales(own, name, group=dist.group.WORLD))
        dist.all_gather_object(parts, q)
        assert_same_parts(qgen.cat(parts, dim), qgen.quantize(x, name))
    own = torch.full((2, 2), torch.nan) if rank else torch.ones(0, 2)
    assert qgen.tensor_scales(own, "fp8_tensor", group=dist.group.WORLD)["scale"].isnan()
    dist.destroy_process_group()


def test_two_processes_shards_equal_the_whole(tmp_path):
    assert torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2, join=True) is None


def test_a_cut_through_a_rotated_run_is_refused():
    q = qgen.quantize(randn(4, 128), "turboquant4")
    assert_same_bytes(qgen.dequantize(qgen.split(q, 2, 0)[1]), qgen.dequantize(q)[2:])
    with pytest.raises(ValueError, match="rotat"):
        qgen.split(q, 64, 1)
