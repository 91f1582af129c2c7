"""The modules that take the places of a pipeline's transformer and VAE, and send their work to the workers."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from ..errors import InputError, UnsupportedError
from ..planning.describe import RUN_CACHE
from ..pool.engine_caller import Job
from ..pool.plain_client import PlainClient
from ..protocol.plain_calls import PlainCall
from ..sharded_tensor.blocks import blocks_in, is_linear
from .recipe import recipe_of, settings_of
from .source import FolderWeights

log = logging.getLogger("parallel_dit")

# An estimate of what a VAE holds at its peak, by which the workers make room for it.
_VALUES_A_PIXEL = 2000


def warn_of_staying(name: str, reason: str) -> None:
    log.warning("Parallel DiT: The %s %s. It runs as plain diffusers, on one device.", name, reason.rstrip("."))


class RemoteModel(nn.Module):
    """It has one empty parameter, through which diffusers reads and changes its device and dtype.

    Its other attributes are the original's, whose layers read their weights again if they are called in this process.
    """

    original: Any

    def __init__(self, original: Any, name: str, client: PlainClient) -> None:
        super().__init__()
        device = "cpu" if original.device.type == "meta" else original.device
        self.anchor = nn.Parameter(torch.empty(0, dtype=original.dtype, device=device), requires_grad=False)
        self.client, self._name, self._dtype, self._is_here = client, name, original.dtype, False
        self._weights = FolderWeights(original, client.spec.path, lambda: self.device)
        vars(self)["original"] = original

    def __getattr__(self, name: str) -> Any:
        if name == "anchor" or name[0] == "_" or "original" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "original" in vars(self) and name != "training" and name in settings_of(self.original):
            setattr(self.original, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    def _compute(self, calls: Sequence[PlainCall], on_workers: Callable[[list[PlainCall]], list[Any]]) -> list[Any]:
        if self.dtype != self._dtype:
            self._dtype = self.dtype
            nn.Module.to(self.original, self.dtype)
            with self._weights.unhooked():
                self.client.recipe = None if self._is_here else recipe_of(self.original)
        reason = None
        if not self._is_here:
            try:
                return on_workers([each._replace(settings=settings_of(self.original)) for each in calls])
            except UnsupportedError as error:
                log.info("Parallel DiT: the workers met %s", error)
                reason = error.things[0]
            self.client.unload()
        self._weights.restore(self.original)
        results = [getattr(self.original, each.method)(*each.args, **each.kwargs) for each in calls]
        # Only now, since a call that fails here too was given a bad input.
        if reason:
            warn_of_staying(self._name, f"cannot run on the workers, which met {reason}")
            self._is_here = True
        return results


class RemoteTransformer(RemoteModel):
    def __init__(self, original: Any, name: str, client: PlainClient) -> None:
        super().__init__(original, name, client)
        # Takes this module and a call, during a call of the pipeline.
        self.on_call: Callable[[RemoteTransformer, PlainCall], Any] | None = None
        self._said: set[str] = set()
        self._estimate = ActivationEstimate(original)
        # Some pipelines ask which arguments it takes.
        self.forward = functools.wraps(original.forward)(functools.partial(RemoteTransformer._forward, self))

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.on_call is None:
            raise InputError("This transformer is on the workers. Call the object that parallelise returned.")
        return self.on_call(self, PlainCall("forward", args, kwargs, len(latent_of(args, kwargs))))

    def compute(self, jobs: Sequence[Job]) -> list[Any]:
        home = latent_of(jobs[0].call.args, jobs[0].call.kwargs)[0].device

        def on_workers(calls: list[PlainCall]) -> list[Any]:
            return self.client.call_each([job._replace(call=each) for job, each in zip(jobs, calls, strict=True)], home)

        results = self._compute([each.call for each in jobs], on_workers)
        for name in self.client.left_out.keys() - self._said:
            self._said.add(name)
            level = logging.INFO if name == RUN_CACHE else logging.WARNING
            log.log(level, "Parallel DiT: the %s leaves out %s: %s.", self._name, name, self.client.left_out[name])
        return results

    def activation_bytes(self, call: PlainCall) -> int:
        return self._estimate.bytes_for(call, self.dtype)


class ActivationEstimate:
    def __init__(self, model: Any) -> None:
        layers: list[Any] = [each for _, block in blocks_in(model) for each in block.modules() if is_linear(each)]
        widths, patch = sorted(each.in_features for each in layers) or [0], model.config.get("patch_size") or 2
        self._values_a_token = 10 * widths[len(widths) // 2] + 2 * widths[-1]
        self._cells = math.prod(patch) if isinstance(patch, list | tuple) else patch**2

    def bytes_for(self, call: PlainCall, dtype: torch.dtype) -> int:
        """A latent is either tokens already, or a picture that is cut into patches."""
        rows = latent_of(call.args, call.kwargs)
        tokens = sum(math.prod(each.shape[1:]) // self._cells if each.ndim > 2 else len(each) for each in rows)
        return tokens * self._values_a_token * dtype.itemsize


class RemoteVae(RemoteModel):
    def __init__(self, original: Any, name: str, client: PlainClient, scale: int, has_bands: bool) -> None:
        """A latent's cell has `scale` pixels along a side."""
        super().__init__(original, name, client)
        self._scale, self._has_bands = scale, has_bands

    @apply_forward_hook
    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self._transcode(PlainCall("encode", args, kwargs, band_rows=self._scale))

    @apply_forward_hook
    def decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._transcode(PlainCall("decode", args, kwargs, band_rows=1))

    def _transcode(self, call: PlainCall) -> Any:
        x = latent_of(call.args, call.kwargs)
        pixels = math.prod(x.shape[-2:]) * (self._scale // call.band_rows) ** 2
        room = pixels * _VALUES_A_PIXEL * self.dtype.itemsize
        return self._compute([call], lambda calls: self.client.help_with(calls, x.device, room, not self._has_bands))[0]


def latent_of(args: Sequence[Any], kwargs: Any) -> Any:
    """A model's main input: a tensor, or a list with one for each row."""
    first = args[0] if args else kwargs.get("hidden_states", kwargs.get("x"))
    return first if first is not None else next(each for each in kwargs.values() if isinstance(each, Tensor))
