"""An engine whose model is built from its file, and whose calls are plain data. It may be on another machine."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..planning.placement import Footprint
from ..protocol import messages as m
from ..protocol import plain
from ..protocol.plain_calls import PlainCall, random_states, restore_random_states
from ..sharded_tensor.dispatcher import DISPATCHER
from ..sharded_tensor.tensor import follow_data_assignments
from ..weights.store.layer_store import Checkpoint, OwnPlacement
from . import split_model
from .bands import Bands
from .engine_context import EngineContext
from .split_model import SplitModel

_CPU = torch.device("cpu")


class Weights(split_model.Weights, Protocol):
    footprint: Footprint
    is_placed: bool

    @property
    def held_bytes(self) -> int: ...
    def place(self, placement: OwnPlacement, checkpoint: Checkpoint) -> None: ...
    def release(self, wanted: float) -> None: ...


class PlainEngine:
    """A host's adapter is a subclass. Only the host's own code runs here, so none of it has to be watched."""

    kinds: plain.Kinds = {}  # noqa: RUF012
    # The model's methods that may be called.
    methods: Collection[str]
    private_attributes: Collection[str] = ()
    _weights: Weights | None = None

    def __init__(self, device: torch.device) -> None:
        self.device, self.split, self._bands = device, SplitModel(self, device), Bands()
        self._jobs: tuple[Any, Sequence[Tensor]] | None = None
        self._arguments: list[Tensor] = []
        DISPATCHER.device = device
        follow_data_assignments()

    def build(self, recipe: Any, parts: int) -> tuple[nn.Module, Weights]:
        raise NotImplementedError

    def run(self, model: nn.Module, call: PlainCall, context: EngineContext) -> Any:
        raise NotImplementedError

    def is_by_token(self, layer: nn.Module) -> bool:
        raise NotImplementedError

    def is_shared(self, tensor: Tensor) -> bool:
        return any(tensor is each for each in self._arguments)

    def is_foreign(self, value: object) -> bool:
        return False

    def may_copy_lazily(self, tensor: Tensor) -> bool:
        return True

    def effects(self) -> None:
        pass

    @property
    def held_bytes(self) -> int:
        return self._weights.held_bytes if self._weights else 0

    def update(self, message: m.UpdateEngine, blobs: Sequence[Tensor]) -> m.EngineWeights:
        content: Any = message.content
        if "recipe" in content:
            self.release(float("inf"))
            self._weights = None
            with torch.inference_mode():
                recipe = plain.unpack(content["recipe"], blobs, _CPU, self.kinds)
                self._model, self._weights = self.build(recipe, message.tensor)
            self.split.attach(self._model)
        else:
            self._jobs = content["jobs"], blobs
        assert self._weights is not None
        return m.EngineWeights(self._weights.footprint, self._weights.is_placed, self.held_bytes)

    @torch.inference_mode()
    def place(self, placement: OwnPlacement, checkpoint: Checkpoint) -> None:
        assert self._weights is not None
        self.split.recorded.forget()
        self._weights.place(placement, checkpoint)

    @torch.inference_mode()
    def release(self, wanted: float) -> None:
        if self._weights:
            self.split.recorded.forget()
            self._weights.release(wanted)

    @torch.inference_mode()
    def reset(self) -> None:
        if self._weights:
            self._weights.store.reset()

    def end_run(self) -> None:
        self._jobs = None
        self.reset()
        self.split.end_run()

    def fetch(self, message: m.FetchFromEngine) -> Tensor:
        raise InputError("This model keeps no tensor for its caller.")

    def call(self, context: EngineContext, message: m.CallEngine) -> m.EngineAnswer:
        assert self._jobs is not None and self._weights is not None
        groups, weights, (jobs, blobs), self._jobs = context.groups, self._weights, self._jobs, None
        data, start, stop = jobs[message.call_number(groups.job_index)]
        # Copies, since the worker keeps some blobs for later calls. Outside inference mode they count their writes.
        states, calls = plain.unpack(data, [each.clone() for each in blobs[start:stop]], self.device, self.kinds)
        restore_random_states(states, self.device)
        before = random_states(self.device)
        try:
            results = [self._call(context, message, PlainCall(*each)) for each in calls]
            forward = self.split.forward
        finally:
            self._arguments = []
            if message.is_helper:
                self.end_run()
        after = random_states(self.device)
        has_drawn = not all(one is None or torch.equal(one, other) for one, other in zip(before, after, strict=True))  # type: ignore[arg-type]
        try:
            content, tensors = plain.pack((results, after if has_drawn else None), self.device, self.kinds)
        except plain.NotPlainError as error:
            raise InputError(f"a model that returns {error}") from None
        # They all have the whole result, and each sends a part of its bytes.
        group = groups.job_and_tensor
        own = [plain.bytes_of(each).tensor_split(group.size)[group.rank] for each in tensors if groups.has_result]
        return m.EngineAnswer(
            keeps_state=has_drawn,
            gathered_shards=weights.store.history,
            held_bytes=self.held_bytes,
            measured=forward.measured,
            job=groups.job_index,
            content=content if groups.is_leader else None,
            blobs=own,
            trace=forward.finish(len(weights.cuts.uncut)) if groups.is_leader else None,
        )

    def _call(self, context: EngineContext, message: m.CallEngine, call: PlainCall) -> Any:
        assert self._weights is not None
        if call.method not in self.methods:
            raise InputError(f"a call of the method {call.method}")
        before, weights = self._state_of(call), self._weights
        if call.band_rows:
            self._bands.begin_call(self._model, context, call.band_rows)

        def compute(is_called_again: bool) -> Any:
            return self.run(self._model, call, context)

        with torch.inference_mode():
            result = self.split.call(context, message, weights, call.batch, False, compute)
        if self._state_of(call) != before:
            raise InputError("a model that changes its arguments")
        return result

    def _state_of(self, call: PlainCall) -> object:
        try:
            data, self._arguments = plain.pack((call.args, call.kwargs), self.device, self.kinds)
        except plain.NotPlainError:
            return None
        versions = (0 if each.is_inference() else each._version for each in self._arguments)
        return repr(data), [*itertools.chain(map(id, self._arguments), versions)]
