"""A model's state in qgen's own format."""

import copy
from typing import Any

import torch
from torch import Tensor

from qgen.checkpoints.formats import native
from qgen.nn.module import QuantizedModule
from qgen.nn.structure import is_transposed


def flatten(model: Any) -> tuple[dict[str, Tensor], dict[str, str], int]:
    """The tensors, the files' metadata, and the format's version."""
    state, weights, inputs, transposed = model.state_dict(), dict[str, Any](), dict[str, Any](), set[str]()
    with torch.device("meta"):  # only the plain model shows which layers were Conv1D
        plain = dict(type(model)(copy.deepcopy(model.config)).named_modules(remove_duplicate=False))
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, QuantizedModule):
            continue
        own = {f"{path}.{name}": q for name, q in module.quantized_weights.items()}
        weights |= own
        inputs |= {f"{path}.{name}": each for name, each in module.quantized_inputs.items()}
        transposed.update(own if is_transposed(plain.get(path, module)) else ())
        for name in module._state_names():
            del state[f"{path}.{name}"]
    if offloaded := [name for name, q in weights.items() if q.device.type == "meta"]:
        raise ValueError(f"the quantized {offloaded[0]} is on the meta device, and has no values to save")
    weights = {name: q.to("cpu") for name, q in weights.items()}  # a prepared one's copy may not fit its GPU
    flat, metadata = native.flatten(weights, inputs, transposed)
    seen = set[tuple[torch.device, int]]()
    for name, tensor in flat.items():  # transformers refuses tensors that share memory
        place = tensor.device, tensor.untyped_storage().data_ptr()
        state[name] = tensor.clone() if place in seen else tensor
        seen.add(place)
    return state, metadata, native.version_for(bool(transposed))
