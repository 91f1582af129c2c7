"""The few calls of CUDA's driver that shared buffers need.

torch's own sharing of CUDA tensors is not offered on Windows, and on Linux it keeps counts in files that a killed
process leaves behind. Nothing here is freed: the driver does that when the worker ends.
"""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch

from ...utils import system
from .interface import LinkError
from .ring_buffer import Copy, Copying

_LAZY_ENABLE_PEER_ACCESS = 1


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


# By their symbols in the driver's library. Each returns 0 or the number of an error.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), IpcHandle, c_uint),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
}


class CudaDriver:
    def __init__(self, device: torch.device) -> None:
        self._device, self._library = device, ctypes.CDLL(system.cuda_driver_library())
        for name, arguments in SIGNATURES.items():
            getattr(self._library, name).argtypes = arguments
        # This makes torch's context the current one of this thread, which is where the driver looks for it.
        torch.cuda.synchronize(device)

    def export(self, size: int) -> tuple[int, str]:
        """New memory on this GPU: its address, and the handle by which other processes open it."""
        address, handle = c_uint64(), IpcHandle()
        self._call("cuMemAlloc_v2", byref(address), size)
        self._call("cuIpcGetMemHandle", byref(handle), address)
        return address.value, bytes(handle).hex()

    def open(self, handle: str) -> int:
        address, raw = c_uint64(), IpcHandle.from_buffer_copy(bytes.fromhex(handle))
        self._call("cuIpcOpenMemHandle_v2", byref(address), raw, _LAZY_ENABLE_PEER_ACCESS)
        return address.value

    def pin(self, memory: range) -> None:
        self._call("cuMemHostRegister_v2", memory.start, len(memory), 0)

    def copier(self, direction: str) -> Copy:
        """Copies on a stream of their own, beside the computing. `direction` is DtoD, DtoH or HtoD."""
        name, stream = f"cuMemcpy{direction}Async_v2", torch.cuda.Stream(self._device, priority=-1)

        def copy(target: int, source: int, size: int, ready: torch.cuda.Event) -> Copying:
            stream.wait_event(ready)
            self._call(name, target, source, size, stream.cuda_stream)
            return stream.record_event()

        return copy

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._library, name)(*arguments):
            self._library.cuGetErrorName(error, byref(text := c_char_p()))
            raise LinkError(f"{name} failed with {(text.value or b'error').decode()} ({error})")
