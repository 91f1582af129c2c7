"""A model on other machines, or another kind of device. Each worker builds it from its file, and is sent plain data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import comfy.model_management as management
from torch import nn

from ....dist_backend.errors import UnsupportedError, name_some
from ....dist_backend.planning.config import LOSSY_KERNELS
from ....dist_backend.planning.plan import Plan
from ....dist_backend.pool.engine_caller import Job
from ....dist_backend.pool.plain_client import NotSentError, PlainClient
from ....dist_backend.pool.scheduler import TeamCall
from ....dist_backend.protocol.plain_calls import PlainCall
from ...native.calls import Call, Overrides, Tree
from ...native.known_patches import OVERRIDE, chosen_kernel
from ...native.plain_data import outline_of
from ..files.mapped_weights import MappedWeights
from ..remote import prepare_workers
from .engine_model import EngineJob, EngineModel
from .model_code import ModelCode
from .module_changes import ModuleChanges, describe


def cannot_be_sent(plan: Plan) -> str:
    return f"cannot be sent to {'other machines' if plan.machines else 'another kind of device than ComfyUI has'}"


class PlainModel(EngineModel):
    client: PlainClient  # type: ignore[assignment]
    takes_code = False

    def __init__(
        self, model: nn.Module, code: ModelCode, client: Any, weights: MappedWeights, options: dict[str, Any]
    ) -> None:
        """`options` are the stock loader's `model_options`."""
        super().__init__(model, code, client)
        self._mapped, self._options, self._changes = weights, options, ModuleChanges(model, code)
        self._outline, self._hindrances = outline_of(model), list[str]()
        self._kernel = client.plan.kernel

    def take(self, patcher: Any, tree: Tree, overrides: Overrides) -> None:
        self._take_settings(patcher)
        self._device = patcher.load_device
        self._hindrances = [*describe(overrides), *self._mapped.changed(values_too=True)]
        self._hindrances += [f"a weight wrapper on {name}" for name in patcher.weight_wrapper_patches]
        settings = {
            "options": self._options | {"dtype": patcher.model.get_dtype()},
            "built_to_cast": patcher.model.model_config.manual_cast_dtype,
            "cast": patcher.model.manual_cast_dtype,
            "force_cast": patcher.force_cast_weights,
            "is_dynamic": patcher.is_dynamic(),
            "outline": self._outline,
        }
        if (made_from := (patcher.patches_uuid, settings)) != self._made_from:
            self.client.recipe = settings | {"patches": {key: list(each) for key, each in patcher.patches.items()}}
            self._made_from = made_from

    def job(self, patcher: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EngineJob:
        """A node that only chooses an attention kernel chooses among ours."""
        job = super().job(patcher, method, args, kwargs)
        if kernel := chosen_kernel(job.sent.call.options.get(OVERRIDE)):
            del job.sent.call.options[OVERRIDE]
        # A choice of an exact kernel leaves that to the config, unless the config's is not exact.
        is_left = kernel is None or (kernel == "auto" and self._kernel not in LOSSY_KERNELS)
        self.client.plan = replace(self.client.plan, kernel=self._kernel if is_left else str(kernel))
        return job

    def run_each(self, jobs: Sequence[EngineJob], is_alone: bool) -> list[Any]:
        with self._as_plain(jobs) as sent:
            prepare_workers(self.client.plan)
            return self.client.call_each(sent, self._device)

    def start(self, job: EngineJob, team: int) -> TeamCall | None:
        with self._as_plain([job]) as (sent,):
            return self.client.start(sent, team, self._device)

    def wait(self, calls: Sequence[TeamCall]) -> tuple[TeamCall, Any] | None:
        return self.client.wait(calls, self._device)

    @contextmanager
    def _as_plain(self, jobs: Sequence[EngineJob]) -> Iterator[list[Job]]:
        things = [*self._hindrances, *self._changes.find(), *self._mapped.changed(values_too=False)]
        if things := things + [each for job in jobs for each in self._hindrances_in(job.sent.call)]:
            raise self._unsupported(f"{name_some(things, 2)}, which")
        settings = {"total_memory": management.get_total_memory(self._device)}
        try:
            yield [
                job._replace(
                    call=PlainCall(job.call.method, job.call.args, dict(job.call.kwargs), job.call.batch, settings)
                )
                for job, _ in jobs
            ]
        except NotSentError as error:
            raise self._unsupported(f"a patch or an input that holds {error.what}, which") from None

    def _hindrances_in(self, call: Call) -> list[str]:
        found = {
            "a replaced forward": call.method == "forward" and "forward" in vars(self._model),
            "a hook LoRA": call.hook_patches,
            "a call under torch.autocast": call.autocast,
        }
        return [name for name, applies in found.items() if applies]

    def _unsupported(self, subject: str) -> UnsupportedError:
        return UnsupportedError(f"{subject} {cannot_be_sent(self.client.plan)}")
