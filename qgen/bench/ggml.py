"""ggml's CPU code as a peer, where its library can be found."""

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

import qgen

TYPES = {"f32": 0, "gguf_q4_0": 2}


class _Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def library() -> Any:
    return (name := ctypes.util.find_library("ggml-cpu")) and ctypes.CDLL(name)


def _call(name: str, *arguments: Any) -> c_void_p:
    function = getattr(library(), name)
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def quantizer(x: Tensor, scheme: str) -> Callable[[], Tensor]:
    """Of fp32 values, with a share of the rows for each of torch's number of threads."""
    name, threads = f"quantize_row_{scheme.removeprefix('gguf_')}", torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)
    _call("ggml_cpu_init")

    def some(rows: Tensor, to: Tensor) -> None:
        _call(name, c_void_p(rows.data_ptr()), c_void_p(to.data_ptr()), c_int64(rows.numel()))

    def quantize() -> Tensor:
        codes = qgen.empty(scheme, x.shape).codes
        list(pool.map(some, x.chunk(threads), codes.chunk(threads)))
        return codes

    return quantize


def product(x: Tensor, weights: qgen.QuantizedTensor) -> Callable[[], Tensor]:
    """It quantizes the fp32 rows to Q8_0 by itself."""
    context, out = (
        _call("ggml_init", _Settings(2 * weights.nbytes, None, False)),
        x.new_empty(len(x), weights.shape[0]),
    )

    def tensor(kind: str, shape: torch.Size, data: Tensor) -> c_void_p:
        made = _call("ggml_new_tensor_2d", context, c_int(TYPES[kind]), *map(c_int64, reversed(shape)))
        ctypes.memmove(_call("ggml_get_data", made), data.data_ptr(), data.nbytes)
        return made

    operands = tensor(weights.scheme.name, weights.shape, weights.codes), tensor("f32", x.shape, x)
    result, graph = _call("ggml_mul_mat", context, *operands), _call("ggml_new_graph", context)
    _call("ggml_build_forward_expand", graph, result)

    def multiply() -> Tensor:
        _call("ggml_graph_compute_with_ctx", context, graph, c_int(torch.get_num_threads()))
        ctypes.memmove(out.data_ptr(), _call("ggml_get_data", result), out.nbytes)
        return out

    return multiply
