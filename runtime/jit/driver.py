"""Loading and launching kernels through the CUDA driver.

This calls the driver through ctypes, with arguments that are packed in one step: a launch then costs little
more than the driver's own work, which is most of an eager call's time.
"""

import contextlib
import ctypes
import functools
import os
import struct
from collections.abc import Callable, Iterator
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch

from qgen.runtime.core.archs import arch_of, dependent_launch
from qgen.runtime.jit.headers import TensorMap

Launch = Callable[[int, Any], None]
"""Takes the number of blocks, and the kernel's arguments as a ctypes struct."""

CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
MAX_DYNAMIC_SHARED_BYTES = 8
MEMORY_KILOHERTZ, MEMORY_BUS_BITS = 36, 37
USABLE_BANDWIDTH = 0.92
"""Of the bus's, on an H100 and on an H200."""
PROMOTE_256_BYTES = 3
MOST_TENSOR_MAPS = 512
SWIZZLES = {64: 2, 128: 3}

_CONFIG = struct.Struct("=7I4xQQI4x")
"""CUlaunchConfig: the grid, the block, shared bytes, the stream, the attributes and their count."""
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_WORDS, _EXTENTS = struct.Struct("=2I").pack, struct.Struct("=2Q").pack
_Room = ctypes.c_char * 192


class Function:
    def __init__(
        self, binary: bytes, name: str, threads: int, shared_bytes: int, device: torch.device
    ) -> None:
        self.threads, self.shared_bytes, self.device = threads, shared_bytes, device
        module, self._handle = c_void_p(), c_void_p()
        with _context(device.index):
            _call("cuModuleLoadData", byref(module), binary)
            _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
            if shared_bytes:
                _call("cuFuncSetAttribute", self._handle, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def launcher(self, cluster: int = 0) -> Launch:
        threads, shared_bytes = self.threads, self.shared_bytes
        index, handle = self.device.index, self._handle
        attributes, count = _attributes(cluster, dependent_launch(arch_of(self.device)))
        pack, start = _CONFIG.pack, _library().cuLaunchKernelEx
        current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice

        def launch(blocks: int, arguments: Any) -> None:
            config = pack(blocks, 1, 1, threads, 1, 1, shared_bytes, current_stream(index), attributes, count)
            listed = byref(c_void_p(addressof(arguments)))
            # A new thread has no context yet, and another device's will not do.
            if current_device() != index or start(config, handle, listed, None):
                with _context(index):
                    _call("cuLaunchKernelEx", config, handle, listed, None)

        return launch

    @functools.cache  # noqa: B019 - functions stay loaded
    def resident_clusters(self, cluster: int) -> int:
        """How many clusters of so many blocks the GPU holds at once. With 0, how many blocks."""
        if not cluster:
            with _context(self.device.index):
                shape = self._handle, self.threads, c_size_t(self.shared_bytes)
                _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(count := c_int()), *shape)
            return count.value * processors(self.device)
        config = _CONFIG.pack(
            cluster, 1, 1, self.threads, 1, 1, self.shared_bytes, 0, *_attributes(cluster, False)
        )
        with _context(self.device.index):
            _call("cuOccupancyMaxActiveClusters", byref(count := c_int()), self._handle, config)
        return count.value


def _attributes(cluster: int, dependent: bool) -> tuple[int, int]:
    """The address of the list, and its length."""
    listed = _listed(cluster, dependent)
    return addressof(listed), len(listed) // _ATTRIBUTE.size


@functools.cache
def _listed(cluster: int, dependent: bool) -> Any:
    packed = _ATTRIBUTE.pack(CLUSTER_DIMENSION, cluster, 1, 1) if cluster else b""
    return ctypes.create_string_buffer(
        packed + _ATTRIBUTE.pack(PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0) * dependent
    )


class TensorMaps(dict[int, Any]):
    """By its address, TMA's description of a matrix of bytes, in swizzled boxes. Outside it is zeros."""

    __slots__ = ("_index", "_shape")

    def __init__(self, rows: int, columns: int, pitch: int, box: tuple[int, int], index: int) -> None:
        """`box` is (rows, columns)."""
        extents = _EXTENTS(columns, rows), _EXTENTS(pitch, 0), _WORDS(box[1], box[0]), _WORDS(1, 1)
        self._shape, self._index = (*extents, 0, SWIZZLES[box[1]], PROMOTE_256_BYTES, 0), index

    def __missing__(self, address: int) -> Any:
        if len(self) >= MOST_TENSOR_MAPS:
            self.clear()
        start = -addressof(room := _Room()) % 64
        arguments = byref(room, start), 0, 2, c_void_p(address), *self._shape
        if _library().cuTensorMapEncodeTiled(*arguments):
            with _context(self._index):
                _call("cuTensorMapEncodeTiled", *arguments)
        found = self[address] = TensorMap.from_buffer_copy(room, start)
        return found


def processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Of its memory, in bytes a microsecond. The bus moves bits twice a clock."""
    _call("cuDeviceGet", byref(handle := c_int()), device.index)
    _call("cuDeviceGetAttribute", byref(kilohertz := c_int()), MEMORY_KILOHERTZ, handle)
    _call("cuDeviceGetAttribute", byref(bits := c_int()), MEMORY_BUS_BITS, handle)
    return USABLE_BANDWIDTH * 2 * kilohertz.value / 1000 * bits.value / 8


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
