"""torch's stream sanitizer, told also of what it cannot see by itself: NCCL's and the driver's reads and writes."""

import ctypes
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.cuda import _sanitizer

from .activate import load

_OnAccess = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def enable(path: str) -> None:
    """Races are appended to the file at `path`. They are not raised, since a fallback could hide an exception."""
    mode = _sanitizer.cuda_sanitizer.dispatch
    events = mode.event_handler
    find_races, dispatch, query = events._handle_kernel_launch, type(mode).__torch_dispatch__, torch.cuda.Event.query

    def report_races(*launch: Any) -> list[Any]:
        if races := find_races(*launch):
            with open(path, "a") as file:
                print(*races, sep="\n", file=file)
        return []

    def on_access(stream: int | None, address: int, is_write: int, call: bytes) -> None:
        read, written = (set(), {address}) if is_write else ({address}, set())
        report_races(stream or 0, read, written, set(), call.decode(), {address: []})

    def on_operation(self: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if FakeTensor in types:
            # FSDP works out shapes on these.
            return op(*args, **kwargs or {})
        if any(each not in _PLAIN for each in types):
            # A subclass has no memory of its own. The operations on the tensors inside it come here next.
            return NotImplemented
        # NCCL reports what an exchange does, on its own stream.
        return op(*args, **kwargs or {}) if op.namespace == "c10d" else dispatch(self, op, types, args, kwargs)

    def query_and_note(event: torch.cuda.Event) -> bool:
        """A host that has seen an event finish has waited for it."""
        if is_finished := query(event):
            events._handle_event_synchronization(event.cuda_event)
        return is_finished

    events._handle_kernel_launch = report_races
    type(mode).__torch_dispatch__ = on_operation
    torch.cuda.Event.query = query_and_note
    # Kept on the handler, since C holds no reference to it.
    events.on_access = _OnAccess(on_access)
    hook = ctypes.c_void_p.in_dll(load("libcuda.so.1"), "virtual_gpu_on_access")
    hook.value = ctypes.cast(events.on_access, ctypes.c_void_p).value
    _sanitizer.enable_cuda_sanitizer()
