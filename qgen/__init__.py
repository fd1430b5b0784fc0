"""qgen: quantization kernels from short specs, with the same bits on every backend."""

from qgen import experts, kv
from qgen.catalog import Spec, load_spec, parse_spec, producer, producers, scheme, schemes
from qgen.dsl.errors import SpecError
from qgen.experts import moe
from qgen.fnuz import to_fnuz
from qgen.fused import gated_quantize, layer_norm_quantize, rms_norm_quantize
from qgen.runtime.fused import fused_quantize
from qgen.runtime.matmul.grouped import grouped_matmul
from qgen.runtime.matmul.op import matmul
from qgen.runtime.ops import dequantize, quantize, requantize
from qgen.runtime.producer import Producer
from qgen.runtime.scheme import Scheme
from qgen.runtime.tensor import QuantizedTensor, empty

__all__ = [
    "Producer",
    "QuantizedTensor",
    "Scheme",
    "Spec",
    "SpecError",
    "dequantize",
    "empty",
    "experts",
    "fused_quantize",
    "gated_quantize",
    "grouped_matmul",
    "kv",
    "layer_norm_quantize",
    "load_spec",
    "matmul",
    "moe",
    "parse_spec",
    "producer",
    "producers",
    "quantize",
    "requantize",
    "rms_norm_quantize",
    "scheme",
    "schemes",
    "to_fnuz",
]
