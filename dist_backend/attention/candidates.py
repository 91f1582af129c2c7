"""Every attention kernel that a worker may use, with how it is called and where it can run.

docs/reference.md lists them for users. test_kernel_signatures.py holds each call against its library's source.
"""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .kernels import Kernel, Partial

# (whether the log-sum-exp is needed) -> the kernel. It raises if the library is missing or cannot give that.
Loader = Callable[[bool], Kernel]
# (q, k, v, whether the log-sum-exp is needed) -> the output, alone or with a `[batch, heads, queries]` log-sum-exp.
_Call = Callable[[Tensor, Tensor, Tensor, bool], Any]
_AMPERE_ON = range(80, 1000)
# The module through which yunchang calls other libraries.
_YUNCHANG = "yunchang.kernels"


@dataclass(frozen=True)
class Candidate:
    load: Loader
    # The modules that it needs besides torch, and the distributions whose versions a remembered choice depends on.
    modules: tuple[str, ...] = ()
    distributions: tuple[str, ...] = ()
    # NVIDIA's compute capabilities, times ten. On others some builds abort the process instead of raising.
    capabilities: range = _AMPERE_ON
    on_amd: bool = False
    # For a lossy kernel, the setting that asks for it, and the error that its check allows.
    lossy: tuple[str, float] | None = None

    def is_installed(self) -> bool:
        try:
            return all(importlib.util.find_spec(name) for name in self.modules)
        except ModuleNotFoundError:
            return False

    def versions(self) -> list[str]:
        return [each.version for name in self.distributions for each in metadata.distributions(name=name)]


def _library(
    calling: Callable[[Any], _Call], modules: tuple[str, ...], *fields: Any, via: str = "", **named: Any
) -> Candidate:
    """A `Candidate` with these fields. `calling` is given the module named by `via`, or else the first one."""

    def load(needs_lse: bool) -> Kernel:
        call = calling(importlib.import_module(via or modules[0]))

        def call_library(q: Tensor, k: Tensor, v: Tensor) -> Partial:
            result = call(q, k, v, needs_lse)
            out, *rest = result if isinstance(result, tuple) else (result,)
            return out, rest[0].transpose(1, 2).float() if needs_lse and rest else None

        return call_library

    return Candidate(load, modules, *fields, **named)


def _flash_attn_2(library: Any) -> _Call:
    return lambda q, k, v, lse: library.flash_attn_func(q, k, v, return_attn_probs=lse)


def _flash_attn_3(library: Any) -> _Call:
    def call(q: Tensor, k: Tensor, v: Tensor, lse: bool) -> Any:
        if not lse:
            return library.flash_attn_func(q, k, v)
        # In 2.8 only this function returns the log-sum-exp. With no new keys to append, it is plain attention.
        return library.flash_attn_with_kvcache(q, k, v, num_splits=1, return_softmax_lse=True)

    return call


def _flash_attn_4(library: Any) -> _Call:
    return lambda q, k, v, lse: library.flash_attn_func(q, k, v, return_lse=lse)


def _sage(library: Any) -> _Call:
    if "return_lse" in inspect.signature(library.sageattn).parameters:
        return lambda q, k, v, lse: library.sageattn(q, k, v, tensor_layout="NHD", return_lse=lse)
    # Version 1 has no log-sum-exp, and subtracts the keys' mean in place.
    return lambda q, k, v, lse: library.sageattn(q, k.clone(), v, tensor_layout="NHD")


def _sage_3(library: Any) -> _Call:
    """SageAttention 3 takes the heads first, has no log-sum-exp, and subtracts the keys' mean in place."""
    return lambda q, k, v, lse: library.sageattn3_blackwell(*kernels.heads_first(q, k.clone(), v)).transpose(1, 2)


def _wrapped(name: str, library: Any) -> Any:
    return library.select_flash_attn_impl(library.AttnType.from_string(name), stage="fwd-only")


def _flashinfer(library: Any) -> _Call:
    function = _wrapped("flashinfer", library)

    def call(q: Tensor, k: Tensor, v: Tensor, lse: bool) -> Any:
        """FlashInfer takes one row of the batch at a time."""
        rows = [function(*row) for row in zip(q.split(1), k.split(1), v.split(1), strict=True)]
        return rows[0] if len(rows) == 1 else tuple(map(torch.cat, zip(*rows, strict=True)))

    return call


def _aiter(library: Any) -> _Call:
    function = _wrapped("aiter", library)
    return lambda q, k, v, lse: function(q, k, v)


def _sage_variant(name: str, capabilities: range) -> Candidate:
    def calling(library: Any) -> _Call:
        function = _wrapped(name, library)
        return lambda q, k, v, lse: function(q, k, v, return_lse=lse)

    needs = ("yunchang", "sageattention.sm80_compile"), ("yunchang", "sageattention")
    return _library(calling, *needs, capabilities, via=_YUNCHANG, lossy=_SAGE)


def _torch(kernel: Any, capabilities: range = _AMPERE_ON, on_amd: bool = True) -> Candidate:
    return Candidate(lambda lse: functools.partial(kernel, needs_lse=lse), capabilities=capabilities, on_amd=on_amd)


_SAGE = "sage", 0.15
# Of two that are equally fast, the earlier is taken.
CANDIDATES = {
    "torch_cudnn": _torch(kernels.torch_cudnn, on_amd=False),
    "torch_flash": _torch(kernels.torch_flash),
    "torch_efficient": _torch(kernels.torch_efficient, range(1000)),
    "flash_attn_2": _library(_flash_attn_2, ("flash_attn.flash_attn_interface",), ("flash-attn",), on_amd=True),
    "flash_attn_3": _library(_flash_attn_3, ("flash_attn_interface",), ("flash-attn-3",), range(90, 91)),
    "flash_attn_4": _library(_flash_attn_4, ("flash_attn.cute", "cutlass"), ("flash-attn-4",), range(80, 130)),
    "flashinfer": _library(_flashinfer, ("yunchang", "flashinfer"), ("yunchang", "flashinfer-python"), via=_YUNCHANG),
    "aiter": _library(_aiter, ("yunchang", "aiter"), ("yunchang", "amd-aiter"), range(0), via=_YUNCHANG, on_amd=True),
    "sage": _library(_sage, ("sageattention",), ("sageattention",), range(75, 1000), on_amd=True, lossy=_SAGE),
    "sage_fp16": _sage_variant("sage_fp16", range(80, 90)),
    "sage_fp16_triton": _sage_variant("sage_fp16_triton", range(80, 91)),
    "sage_fp8": _sage_variant("sage_fp8", range(89, 90)),
    "sage_fp8_sm90": _sage_variant("sage_fp8_sm90", range(90, 91)),
    # It computes in four bits and is less accurate than the others, so a request for `sage` does not select it.
    "sage_3": _library(_sage_3, ("sageattn3",), ("sageattn3",), range(100, 130), lossy=("sage_3", 0.4)),
    "torch_cpu": _torch(kernels.torch_cpu, range(0), on_amd=False),
}


def suitable(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The kernels that could serve such a call, installed or not."""
    if device.type == "cpu":
        return ["torch_cpu"]
    if dtype == torch.float32:
        return ["torch_efficient"]
    if torch.version.hip:
        return [name for name, each in CANDIDATES.items() if each.on_amd]
    major, minor = torch.cuda.get_device_capability(device)
    return [name for name, each in CANDIDATES.items() if 10 * major + minor in each.capabilities]


def asked_for(preference: str, name: str) -> bool:
    """Whether the config's `attention_kernel` asks for this kernel."""
    lossy = CANDIDATES[name].lossy
    if lossy:
        return preference in (name, lossy[0])
    return preference in ("auto", name) or (preference == "torch" and name.startswith("torch_"))
