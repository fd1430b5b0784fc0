"""What pickles may name: the public classes, and through a migration the internal names of qgen 0.1."""

import sys
from types import ModuleType
from typing import Any

import torch

from qgen.nn.experts import QuantizedExperts
from qgen.nn.linear import QuantizedLinear
from qgen.runtime.core.prepared.tensor import PreparedTensor
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import Scheme, restore
from qgen.runtime.core.tensor import QuantizedTensor, restore_tensor

FIRST_NAMES: dict[str, Any] = {
    "qgen.runtime.tensor._restored": lambda *state: restore_tensor(object.__new__(QuantizedTensor), *state),
    "qgen.runtime.scheme.restore": restore,
    "qgen.runtime.reordered.ReorderedTensor": ReorderedTensor,
    "qgen.models.linear.QuantizedLinear": QuantizedLinear,
}


def register() -> None:
    """Loading checks a tensor's parts, and a spec is data, so `torch.load` may take them by default."""
    data: list[Any] = [QuantizedTensor, PreparedTensor, ReorderedTensor, Scheme, Producer]
    for public in (*data, QuantizedLinear, QuantizedExperts):
        public.__module__ = "qgen"
    for name, found in FIRST_NAMES.items():
        module, _, attribute = name.rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), attribute, found)
        data += [(found, name)] * (found is not QuantizedLinear)
    torch.serialization.add_safe_globals(data)
