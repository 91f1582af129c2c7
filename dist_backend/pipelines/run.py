"""One call of a pipeline: which step and conditioning each call of its transformer is for, and which go together."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ..errors import WorkerError
from ..planning.approximations import Approximations
from ..pool.engine_caller import Job
from ..pool.engine_session import Shortcuts
from ..protocol.plain_calls import PlainCall
from .pending import Pending
from .remote_model import RemoteTransformer, latent_of

_TIMESTEPS = ("timestep", "timesteps", "t")
# Takes the step, and which half of the batch has the prompt if the other has the negative prompt.
Approximate = Callable[[int, int | None], Approximations | None]


class _Waiting(NamedTuple):
    job: Job
    # Its result's tensors, which have no values yet.
    memories: list[Tensor]


class Run:
    def __init__(self, approximate: Approximate, may_wait: bool) -> None:
        """With `may_wait`, a step's calls wait for its last, so that they can run side by side."""
        self._approximate, self._may_wait = approximate, may_wait
        self._step, self._timestep, self._calls, self._calls_a_step = -1, None, 0, 0
        # By a call's shapes, its result on the meta device.
        self._results: dict[str, Any] = {}
        self._waiting: list[_Waiting] = []
        self._model: RemoteTransformer | None = None
        # By step, what the workers have measured for a calibration.
        self.sums: dict[int, Tensor] = {}

    def call(self, model: RemoteTransformer, call: PlainCall) -> Any:
        timestep = _timestep_of(model, call)
        if is_new_step := timestep is None or timestep != self._timestep:
            self._step, self._timestep, self._calls_a_step, self._calls = self._step + 1, timestep, self._calls, 0
        if is_new_step or model is not self._model:
            self.finish()
        self._model, self._calls = model, self._calls + 1
        approximations = self._approximate(self._step, _prompt_half(call))
        job = Job(call, Shortcuts(f"call {self._calls}", self._step, approximations), model.activation_bytes(call))
        shapes = _shapes_of((id(model), call.args, call.kwargs))
        if self._may_wait and self._calls < self._calls_a_step and shapes in self._results:
            return self._later(job, self._results[shapes])
        result = self._compute([job])[0]
        if all(type(each) is Tensor or each is None for each in tree_leaves(result)):
            self._results[shapes] = tree_map_only(
                Tensor, lambda each: _Form(each.shape, each.dtype, each.device), result
            )
        return result

    def _later(self, job: Job, like: Any) -> Any:
        forms, tree = tree_flatten(like)
        memories = [each and torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in forms]
        # Copies, since the pipeline may go on to change its own.
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (job.call.args, job.call.kwargs))
        self._waiting.append(
            waiting := _Waiting(job._replace(call=job.call._replace(args=args, kwargs=kwargs)), memories)
        )

        def compute() -> None:
            if any(each is waiting for each in self._waiting):
                self.finish()

        return tree_unflatten([each if each is None else Pending.over(each, compute) for each in memories], tree)

    def finish(self) -> None:
        """Make the calls that are waiting."""
        if self._waiting:
            self._compute([])

    def _compute(self, jobs: list[Job]) -> list[Any]:
        assert self._model is not None
        waiting, self._waiting = self._waiting, []
        results = self._model.compute([*(each.job for each in waiting), *jobs])
        for each, result in zip(waiting, results, strict=False):
            if _shapes_of(tree_leaves(result)) != _shapes_of(each.memories):
                raise WorkerError("The transformer gave results of two shapes for inputs of one. Please report this.")
            for memory, value in zip(each.memories, tree_leaves(result), strict=True):
                if memory is not None:
                    memory.copy_(value)
        if (sums := self._model.client.measured) is not None:
            self.sums[self._step] = self.sums.get(self._step, 0) + sums
        return results[len(waiting) :]


class _Form:
    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device


def _shapes_of(value: Any) -> str:
    leaves, tree = tree_flatten(value)
    return repr((tree, [(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves]))


def _timestep_of(model: RemoteTransformer, call: PlainCall) -> Any:
    given = dict(zip(inspect.signature(model.original.forward).parameters, call.args, strict=False)) | dict(call.kwargs)
    found = next((given[name] for name in _TIMESTEPS if given.get(name) is not None), None)
    # Some models have a timestep for each token, which is 0 for a picture that is given.
    return None if found is None else max(float(torch.as_tensor(each).max()) for each in tree_leaves(found))


def _prompt_half(call: PlainCall) -> int | None:
    x = latent_of(call.args, call.kwargs)
    # diffusers' pipelines put the negative prompt first.
    return 1 if isinstance(x, Tensor) and len(x) % 2 == 0 and torch.equal(*x.chunk(2)) else None
