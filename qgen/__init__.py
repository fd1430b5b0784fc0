"""qgen: quantization kernels from short specs, with the same bits on every backend."""

from qgen.catalog import Spec, load_spec, parse_spec, scheme, schemes
from qgen.dsl.errors import SpecError
from qgen.fnuz import to_fnuz
from qgen.runtime.ops import dequantize, quantize, requantize
from qgen.runtime.scheme import Scheme
from qgen.runtime.tensor import QuantizedTensor, empty

__all__ = [
    "QuantizedTensor",
    "Scheme",
    "Spec",
    "SpecError",
    "dequantize",
    "empty",
    "load_spec",
    "parse_spec",
    "quantize",
    "requantize",
    "scheme",
    "schemes",
    "to_fnuz",
]
