"""Loading and launching kernels through the CUDA driver.

This calls the driver through ctypes, with structures that are filled once: a launch then costs little more
than the driver's own work, which is most of an eager call's time.
"""

import contextlib
import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import torch

from qgen.runtime import cache
from qgen.runtime.cuda import nvrtc
from qgen.runtime.devices import arch_of, capability, dependent_launch

Launch = Callable[..., None]
"""Takes the values that change from call to call."""

CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
MAX_DYNAMIC_SHARED_BYTES = 8
PROMOTE_256_BYTES = 3
SWIZZLES = {64: 2, 128: 3}


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


def obstacle(device: torch.device) -> str | None:
    if capability(arch_of(device)) < 80:
        return "it needs an NVIDIA GPU of sm80 or later"
    return None if cache.built_folders() else nvrtc.obstacle(arch_of(device))


def load(preamble: str, body: str, name: str, device: torch.device) -> c_void_p:
    return _function(nvrtc.cubin(preamble + body, str(arch_of(device)), name), name, device)


def load_hopper(preamble: str, body: str, name: str, device: torch.device, shared_bytes: int) -> c_void_p:
    """For sm90a, with so much dynamic shared memory."""
    function = _function(nvrtc.cubin(preamble + body, "sm90", name, specific=True), name, device)
    with _context(device.index):
        _call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


def _function(binary: bytes, name: str, device: torch.device) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    with _context(device.index):
        _call("cuModuleLoadData", byref(module), binary)
        _call("cuModuleGetFunction", byref(function), module, name.encode())
    return function


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, rows: int, columns: int, pitch: int, box: tuple[int, int], index: int) -> bytes:
    """TMA's description of a matrix of bytes, in swizzled boxes of (rows, columns). Outside it is zeros."""
    room = ctypes.create_string_buffer(128 + 64)
    start = -ctypes.addressof(room) % 64
    shape = (
        (c_uint64 * 2)(columns, rows),
        (c_uint64 * 1)(pitch),
        (c_uint * 2)(box[1], box[0]),
        (c_uint * 2)(1, 1),
    )
    with _context(index):
        options = 0, SWIZZLES[box[1]], PROMOTE_256_BYTES, 0
        _call("cuTensorMapEncodeTiled", byref(room, start), 0, 2, c_void_p(address), *shape, *options)
    return room.raw[start : start + 128]


def processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def resident_clusters(function: c_void_p, threads: int, shared_bytes: int, cluster: int, index: int) -> int:
    """How many clusters of so many blocks the GPU holds at once."""
    count, config = c_int(), _config(cluster, threads, shared_bytes, {CLUSTER_DIMENSION: (cluster, 1, 1)})
    with _context(index):
        _call("cuOccupancyMaxActiveClusters", byref(count), function, byref(config))
    return count.value


def _config(blocks: int, threads: int, shared_bytes: int, attributes: dict[int, tuple[int, ...]]) -> _Config:
    listed = (_Attribute * len(attributes))(*(_Attribute(key, 0, value) for key, value in attributes.items()))
    return _Config((blocks, 1, 1), (threads, 1, 1), shared_bytes, None, listed, len(attributes))


def launcher(
    function: c_void_p,
    blocks: int,
    threads: int,
    changing: struct.Struct,
    fixed: bytes,
    device: torch.device,
    shared_bytes: int = 0,
    cluster: int = 0,
) -> Launch:
    """The kernel's one argument is a struct of the `changing` values followed by the `fixed` bytes."""
    argument = ctypes.create_string_buffer(bytes(changing.size) + fixed)
    arguments = (c_void_p * 1)(ctypes.addressof(argument))
    attributes: dict[int, tuple[int, ...]] = {CLUSTER_DIMENSION: (cluster, 1, 1)} if cluster else {}
    if dependent_launch(device):
        attributes[PROGRAMMATIC_STREAM_SERIALIZATION] = (1,)
    config = _config(blocks, threads, shared_bytes, attributes)
    index, config_pointer, lock = device.index, byref(config), threading.Lock()
    fill, start = changing.pack_into, _library().cuLaunchKernelEx
    current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice

    def launch(*values: Any) -> None:
        with lock:
            fill(argument, 0, *values)
            config.stream = current_stream(index)
            # A new thread has no context yet, and another device's will not do.
            if current_device() != index or start(config_pointer, function, arguments, None):
                with _context(index):
                    _call("cuLaunchKernelEx", config_pointer, function, arguments, None)

    return launch


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        reason = c_char_p()
        _library().cuGetErrorString(status, byref(reason))
        raise RuntimeError(f"{name} failed: {(reason.value or b'error %d' % status).decode()}")


@functools.cache
def _primary_context(index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def _context(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
