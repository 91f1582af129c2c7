"""`cuda` tensors on a machine with no GPU. They have shapes and no values, while CPU tensors stay real.

Inside `fake_cuda`, what would fail or stall on a GPU raises `GpuMistake`.
"""

import contextlib
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
COPIES = (aten._to_copy, aten.to, aten.copy_)
# The values of their inputs decide their results, or their results' sizes.
READS = (
    aten.item,
    aten.is_nonzero,
    aten.equal,
    aten._local_scalar_dense,
    aten.nonzero,
    aten._unique2,
    aten.masked_select,
)


class GpuMistake(BaseException):
    """Not an `Exception`, so that no fallback swallows it."""


class Event:
    def __init__(self, *args, **kwargs):
        pass

    record = wait = synchronize = __init__

    def query(self):
        return True


class Stream:
    cuda_stream = 0
    __init__ = wait_stream = wait_event = synchronize = Event.__init__

    def record_event(self):
        return Event()


def stand_ins(capability=(9, 0)):
    """For the parts of `torch.cuda` that are not tensors."""
    nothing = dict.fromkeys(("set_device", "init", "synchronize", "empty_cache"), lambda *args: None)
    return mock.patch.multiple(
        torch.cuda,
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        stream=contextlib.nullcontext,
        is_current_stream_capturing=lambda: False,
        get_device_capability=lambda device=None: capability,
        get_device_name=lambda device=None: "fake",
        **nothing,
    )


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        # Set while the host is ahead of the GPU. It must then neither wait for it nor compute for it.
        self.is_in_blocks = False
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        leaves = pytree.tree_leaves((args, kwargs))
        on_gpu = [each for each in leaves if isinstance(each, torch.Tensor) and each.is_cuda]
        on_cpu = [each for each in leaves if isinstance(each, torch.Tensor) and each.is_cpu and each.ndim]
        targets = {each.type for each in leaves if isinstance(each, torch.device)}
        if func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        if not on_gpu and "cuda" not in targets:
            computes = not func.is_view and func is not aten.detach_.default
            if self.is_in_blocks and computes and any(each.is_floating_point() for each in on_cpu):
                raise GpuMistake(f"{func} computes on a tensor that was left on the CPU")
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        self.seen.add(name := func.overloadpacket)
        if name in READS or (
            name in COPIES and on_gpu and ("cpu" in targets or (name is aten.copy_ and args[0].is_cpu))
        ):
            raise GpuMistake(f"{func} reads the GPU's values on the host")
        if name in (aten.index, aten.index_put_) and any(
            each is not None and each.dtype == torch.bool for each in args[1]
        ):
            raise GpuMistake(f"{func} with a mask reads the GPU's values on the host")
        if on_cpu and name not in COPIES:
            raise GpuMistake(f"{func} mixes devices")
        if on_cpu and self.is_in_blocks and not (kwargs.get("non_blocking") or any(each is True for each in args)):
            raise GpuMistake(f"{func} makes the host wait for the GPU")
        if name in COPIES:
            # Given only real tensors, the fake mode would try the copy for real.
            args = pytree.tree_map_only(torch.Tensor, _fake, args)
        return func(*args, **kwargs)


def _fake(tensor):
    if isinstance(tensor, FakeTensor) or tensor.is_cuda:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


@contextlib.contextmanager
def fake_cuda():
    with (
        stand_ins(),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch.object(FakeTensor, "tolist", lambda tensor: tensor.cpu()),
        FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        Watch() as watch,
    ):
        yield watch
