"""qgen: quantization kernels from short specs, with the same bits on every backend."""

from typing import TYPE_CHECKING, Any

from qgen import checkpoints, experts, kv, pickles
from qgen.calibrated import quantize_calibrated
from qgen.compiler.catalog import Spec, load_spec, parse_spec, producer, producers, scheme, schemes
from qgen.dsl.errors import SpecError
from qgen.experts import moe
from qgen.fake import fake_quantize
from qgen.fnuz import to_fnuz
from qgen.fused import gated_quantize, layer_norm_quantize, rms_norm_quantize
from qgen.models.calibration import Calibration, calibrate
from qgen.nn.experts import QuantizedExperts
from qgen.nn.linear import QuantizedLinear
from qgen.nn.training import TrainingLinear
from qgen.pretrained import load_model, quantize_model
from qgen.runtime.core.prepared.tensor import PreparedTensor
from qgen.runtime.core.producer import Producer
from qgen.runtime.core.reordered import ReorderedTensor
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.core.tensor import QuantizedTensor, empty
from qgen.runtime.jit.cache import NotCompiled
from qgen.runtime.ops import pytrees
from qgen.runtime.ops.convert import dequantize, quantize, requantize
from qgen.runtime.ops.fused import fused_quantize
from qgen.runtime.ops.grouped import grouped_matmul
from qgen.runtime.ops.matmul import matmul
from qgen.runtime.ops.prepare import prepare
from qgen.runtime.ops.transposing import quantize_with_transpose
from qgen.sharding import cat, split, tensor_scales

if TYPE_CHECKING:
    from qgen.plugins.transformers import QgenConfig as QgenConfig
    from qgen.plugins.transformers.cache import QuantizedCache as QuantizedCache

pickles.register()
pytrees.register()

# QgenConfig and QuantizedCache are left out, or `from qgen import *` would need transformers.
__all__ = [
    "Calibration",
    "NotCompiled",
    "PreparedTensor",
    "Producer",
    "QuantizedExperts",
    "QuantizedLinear",
    "QuantizedTensor",
    "ReorderedTensor",
    "Scheme",
    "Spec",
    "SpecError",
    "TrainingLinear",
    "calibrate",
    "cat",
    "checkpoints",
    "dequantize",
    "empty",
    "experts",
    "fake_quantize",
    "fused_quantize",
    "gated_quantize",
    "grouped_matmul",
    "kv",
    "layer_norm_quantize",
    "load_model",
    "load_spec",
    "matmul",
    "moe",
    "parse_spec",
    "prepare",
    "producer",
    "producers",
    "quantize",
    "quantize_calibrated",
    "quantize_model",
    "quantize_with_transpose",
    "requantize",
    "rms_norm_quantize",
    "scheme",
    "schemes",
    "split",
    "tensor_scales",
    "to_fnuz",
]


def __getattr__(name: str) -> Any:
    if name == "QgenConfig":
        from qgen.plugins.transformers import QgenConfig

        return QgenConfig
    if name == "QuantizedCache":
        from qgen.plugins.transformers.cache import QuantizedCache

        return QuantizedCache
    raise AttributeError(f"module 'qgen' has no attribute {name!r}")
