"""Writing checkpoints by hand, with no help from qgen."""

import json
import struct
from pathlib import Path

import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def written(tensors, settings, file="config.json"):
    Path("model").mkdir(exist_ok=True)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, "model/model.safetensors")
    if settings is not None:
        Path("model", file).write_text(
            json.dumps({"quantization_config": settings} if file == "config.json" else settings)
        )
    return "model"


def packed(values, bits):
    """Each row as a little-endian stream of int32 words."""
    size = -(-values.shape[1] * bits // 32) * 4
    rows = [sum(v << i * bits for i, v in enumerate(row)).to_bytes(size, "little") for row in values.tolist()]
    return torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.int32).view(len(values), -1)


def fp8(module, scale="weight_scale", dtype=FP8):
    """A layer's tensors, with one scale, and their values."""
    codes = (torch.randn(8, 32) * 20).to(dtype)
    return {f"{module}.weight": codes, f"{module}.{scale}": torch.tensor(0.25)}, codes.float() / 4


def nvfp4(module):
    """As ModelOpt stores it."""
    codes, scale = torch.randint(16, (8, 32)), torch.rand(8, 2).to(FP8)
    own = {"weight": packed(codes, 4).view(torch.uint8), "weight_scale": scale}
    own["weight_scale_2"] = torch.tensor(0.5)
    values = E2M1[codes] * scale.float().repeat_interleave(16, 1) / 2
    return {f"{module}.{part}": each for part, each in own.items()}, values


def compressed(*groups, **more):
    """The config of FP8 weights with one scale. Each group has its targets and any other settings."""
    weights = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    listed = {f"group_{n}": {"weights": weights} | group for n, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": listed} | more


def gguf_header(tensors, alignment=32):
    """Each tensor is a name, a shape, a type's number and an offset. The padding is not included."""

    def text(words):
        return struct.pack("<Q", len(words)) + words.encode()

    keys = [
        text("general.alignment") + struct.pack("<II", 4, alignment),
        text("tokens") + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("bc"),
        text("scores") + struct.pack("<IIQff", 9, 6, 2, 0.5, 1.5),
    ]
    described = [
        text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        for name, shape, kind, offset in tensors
    ]
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys + described)
