"""Each format as its documents lay it out, packed here bit by bit."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import qgen
from qgen.checkpoints import CheckpointError, load
from tests.checkpoints.formats import E2M1, FP8, packed, written
from tests.support import assert_same_bytes, error


def integers(bits, size):
    """Codes of [K, N], zero points, scales and each row's group."""
    groups = torch.arange(96) // (size if size > 0 else 96)
    zeros = torch.randint(1, 1 << bits, (int(groups[-1]) + 1, 32))
    return torch.randint(1 << bits, (96, 32)), zeros, torch.rand(zeros.shape).half(), groups


def gptq(bits=4, size=32, version="gptq", scattered=False):
    codes, zeros, scales, groups = integers(bits, size)
    groups = groups[torch.randperm(96)] if scattered else groups
    tensors = {"qweight": packed(codes.T, bits).T, "qzeros": packed(zeros - int(version == "gptq"), bits)}
    tensors |= {"scales": scales, "g_idx": groups.int(), "bias": torch.ones(32)}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": version}
    values = ((codes - zeros[groups]) * scales[groups].float()).T
    return {f"up.{name}": each for name, each in tensors.items()}, settings | {"desc_act": scattered}, values


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize(
    ("bits", "size", "version"),
    [(4, 32, "gptq"), (4, -1, "gptq_v2"), (3, 64, "gptq"), (2, 32, "gptq_v2"), (8, 32, "gptq")],
)
def test_gptq(bits, size, version, scattered):
    tensors, settings, values = gptq(bits, size, version, scattered)
    found = load(written(tensors, settings))
    assert list(found) == ["up.bias", "up.weight"] and torch.equal(
        qgen.dequantize(found["up.weight"]), values
    )


def test_scattered_groups_multiply_run_and_are_saved_but_not_misread():
    tensors, settings, values = gptq(scattered=True)
    found, x = load(written(tensors, settings, "quantize_config.json")), torch.randn(3, 96)
    q, model = found["up.weight"], torch.nn.ModuleDict({"up": torch.nn.Linear(96, 32, device="meta")})
    assert error(qgen.matmul(x, q), x.double() @ values.double().T) < 1e-6
    assert error(qgen.quantize_model(model, found)["up"](x), x.double() @ values.double().T + 1) < 1e-6
    assert_same_bytes(qgen.requantize(q, "int8_token").codes, qgen.quantize(values, "int8_token").codes)
    qgen.checkpoints.save(found, "again.safetensors")
    assert torch.equal(qgen.dequantize(load("again.safetensors")["up.weight"]), values)
    with pytest.raises(TypeError, match="reordered columns"):
        qgen.split(q, 16)


def test_awq():
    codes, zeros, scales, groups = integers(4, 32)
    words = [
        packed(each.view(-1, 4, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for each in (codes, zeros)
    ]
    tensors = {"up.qweight": words[0], "up.qzeros": words[1], "up.scales": scales}
    found = load(written(tensors, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}))
    assert torch.equal(
        qgen.dequantize(found["up.weight"]), ((codes - zeros[groups]) * scales[groups].float()).T
    )


def block_fp8(shape=(256, 128)):
    codes, scale = (torch.randn(shape) * 50).to(FP8), torch.rand(-(-shape[0] // 128), -(-shape[1] // 128))
    values = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"up.weight": codes, "up.weight_scale_inv": scale}, settings, values


@pytest.mark.parametrize("shape", [(256, 128), (2, 256), (130, 200)])
def test_the_config_decides_the_granularity_and_scale_inv_multiplies(shape):
    tensors, settings, values = block_fp8(shape)
    found = load(written(tensors, settings) + "/model.safetensors")
    assert torch.equal(qgen.dequantize(found["up.weight"]), values)
    assert found.activations("up.weight") == (qgen.scheme("fp8_group128"), {})


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8", "activation_scheme": "static"}])
def test_per_tensor_fp8_with_its_input_and_kv_scales(settings):
    codes, scales = torch.randn(4, 8).to(FP8), {"up.weight_scale": 0.5, "up.input_scale": 3, "a.kv_scale": 2}
    scales |= {"b.k_proj.k_scale": 0.5, "b.v_proj.v_scale": 0.25}
    found = load(
        written({"up.weight": codes} | {n: torch.tensor(float(v)) for n, v in scales.items()}, settings)
    )
    assert torch.equal(qgen.dequantize(found["up.weight"]), codes.float() / 2)
    assert found.activations("up.weight").given["scale"] == found["up.input_scale"] == 3
    assert found.kv_scales("sm90") == {"a": (2, 2), "b": (0.5, 0.25)}
    assert found.kv_scales("gfx942")["b"] == (1, 0.5)


def four_bit_floats(convention):
    """Gate and up, with global scales 1 and 2."""
    generator, tensors, values = torch.Generator().manual_seed(0), {}, []
    for name, whole in (("gate_proj", 1.0), ("up_proj", 2.0)):
        codes, scale = (
            torch.randint(16, (8, 32), generator=generator),
            torch.rand(8, 2, generator=generator).to(FP8),
        )
        values.append(E2M1[codes] * scale.float().repeat_interleave(16, 1) * whole)
        own = {"weight_scale": scale, "weight": packed(codes, 4).view(torch.uint8)}
        if convention == "modelopt":
            own |= {"weight_scale_2": torch.tensor(whole), "input_scale": torch.tensor(0.25)}
        else:
            own["weight_packed"] = own.pop("weight")
            own |= {
                "weight_global_scale": torch.tensor([1 / whole]),
                "input_global_scale": torch.tensor([4.0]),
            }
        tensors |= {f"{name}.{part}": each for part, each in own.items()}
    if convention == "modelopt":
        return written(
            tensors, {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, "hf_quant_config.json"
        ), values
    arguments = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    group = {
        "targets": ["re:.*_proj"],
        "weights": arguments,
        "input_activations": arguments | {"dynamic": "local"},
    }
    return written(
        tensors, {"quant_method": convention, "format": "nvfp4-pack-quantized", "config_groups": {"g": group}}
    ), values


@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
def test_both_global_scale_conventions_agree_and_joined_shards_keep_their_own(convention):
    path, values = four_bit_floats(convention)
    found = load(path)
    for get in (found.__getitem__, found.to_run):
        joined = qgen.cat([get("gate_proj.weight"), get("up_proj.weight")])
        assert torch.equal(qgen.dequantize(joined), torch.cat(values))
    assert found.activations("up_proj.weight").given["global_scale"] == 0.25


def gguf_file(kinds):
    writer, generator = gguf.GGUFWriter("model.gguf", "llama"), np.random.default_rng(0)
    for kind in map(gguf.GGMLQuantizationType.__getitem__, kinds):
        try:
            data = gguf.quantize(generator.standard_normal((3, 512), np.float32), kind)
        except NotImplementedError:  # no byte makes an f16 infinite
            data = generator.integers(0, 0x7C, gguf.quant_shape_to_byte_shape((3, 512), kind), np.uint8)
        writer.add_tensor(f"{kind.name}.weight", data, raw_dtype=kind)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    return Path("model.gguf")


def test_gguf_decodes_as_its_package_does():
    kinds = ["F32", "F16", "BF16", *(name[5:].upper() for name in qgen.schemes() if name.startswith("gguf_"))]
    found = load(gguf_file([*kinds, "IQ2_XS"]))
    for tensor in gguf.GGUFReader("model.gguf").tensors[:-1]:
        ours = found[tensor.name]
        ours = ours.float() if isinstance(ours, torch.Tensor) else qgen.dequantize(ours)
        assert_same_bytes(ours, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), tensor.name)
    with pytest.raises(CheckpointError, match=r"IQ2_XS\.weight: its type, IQ2_XS, has no spec"):
        found["IQ2_XS.weight"]


def test_a_cut_off_file_names_the_tensor():
    written(*block_fp8()[:2])
    for path, name in (
        (Path("model/model.safetensors"), "up.weight"),
        (gguf_file(["F32", "Q8_0"]), "Q8_0.weight"),
    ):
        whole = path.read_bytes()
        for length, words in (
            (len(whole) - 100, f"cut off within {name}"),
            (20, "not a whole"),
            (0, "not a whole"),
        ):
            path.write_bytes(whole[:length])
            with pytest.raises(CheckpointError, match=words):
                load(path)


@pytest.mark.parametrize(
    ("make", "tensors", "settings", "words"),
    [
        (block_fp8, {"up.weight_scale_inv": None}, {}, "up.weight: up.weight_scale_inv is missing"),
        (
            block_fp8,
            {"up.weight_scale_inv": torch.ones(256, 1)},
            {},
            r"up.weight_scale_inv has shape \[256, 1\]",
        ),
        (block_fp8, {"up.weight_scale_inv": torch.ones(2, 1).int()}, {}, "up.weight_scale_inv has dtype"),
        (block_fp8, {"up.weight_scale_inv": torch.ones(2, 1) / 0}, {}, "up.weight: its scale is not finite"),
        (block_fp8, {}, None, r"up.weight_scale_inv has shape \[2, 1\]"),
        (block_fp8, {}, {"quant_method": "hqq"}, "up.weight, hqq, is unknown"),
        (block_fp8, {}, {"weight_block_size": "128"}, "two positive integers"),
        (block_fp8, {"a.k_scale": torch.ones(2)}, {}, "a.k_scale has 2 elements"),
        (block_fp8, {"a.v_scale": torch.tensor(torch.nan)}, {}, "a.v_scale is NaN"),
        (block_fp8, {"up.input_scale": torch.zeros(1)}, {}, "up.input_scale is zero"),
        (gptq, {"up.qzeros": None}, {}, "up.qzeros is missing"),
        (gptq, {"up.g_idx": None}, {"desc_act": True}, "up.g_idx is missing"),
        (gptq, {"up.g_idx": torch.full((96,), 7)}, {}, "up.g_idx does not put 32 columns"),
        (gptq, {}, {"group_size": 16}, "up.qzeros has shape"),
        (gptq, {}, {"checkpoint_format": "marlin"}, "up.weight: its format, 4-bit marlin"),
        (gptq, {}, {"bits": "4"}, "bits cannot be '4'"),
        (gptq, {}, None, "up.qweight is quantized, but there is no config"),
    ],
)
def test_faults_name_the_tensor_and_the_cause(make, tensors, settings, words):
    whole, usual, _ = make()
    path = written(
        {n: t for n, t in (whole | tensors).items() if t is not None},
        None if settings is None else usual | settings,
    )
    with pytest.raises(CheckpointError, match=words):
        dict(load(path))


def test_weights_are_read_only_when_asked_for(monkeypatch):
    path, read = written(*block_fp8()[:2]), []
    monkeypatch.setattr(qgen.checkpoints.files.Weight, "read", lambda weight: read.append(weight.name))
    found = load(path)
    assert "up.weight" in found and found.meta("up.weight").shape == (256, 128) and not read


def test_pickles_are_refused():
    Path("model").mkdir()
    torch.save({"up.weight": torch.ones(2, 2)}, "model/pytorch_model.bin")
    for path in ("model", "model/pytorch_model.bin"):
        with pytest.raises(CheckpointError, match="safetensors"):
            load(path)
