"""One of diffusers' transformers on a pool, with no pipeline around it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..planning.plan import Plan
from ..pool import ModelSpec, Pool
from ..pool.engine_caller import Job
from ..pool.engine_session import Shortcuts
from ..pool.plain_client import PlainClient
from ..protocol.plain_calls import PlainCall
from ..weights.files import file_stamp
from .plain_data import KINDS, model_class
from .recipe import recipe_of
from .remote_model import ActivationEstimate
from .source import without_matrices


class FolderModel:
    def __init__(self, pool: Pool, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """The workers start, and read the folder, at the first call."""
        name = json.loads((folder / "config.json").read_bytes())["_class_name"]
        if (model := without_matrices(model_class(name), folder, dtype)) is None:
            raise InputError(f"{folder} does not have the weights of a {name}. Download it again.")
        spec = ModelSpec(str(folder.resolve()), file_stamp(str(folder)), dtype, dtype)
        self.client = PlainClient(pool, spec, name, Plan(("cpu",)), "diffusers", KINDS, may_decline=False)
        self.client.recipe = recipe_of(model)
        self._pool, self._estimate = pool, ActivationEstimate(model)

    def job(self, inputs: dict[str, Any], shortcuts: Shortcuts | None = None) -> Job:
        """`inputs` are the keyword arguments of the model's forward."""
        call = PlainCall("forward", (), inputs | {"return_dict": False}, len(inputs["hidden_states"]))
        return Job(call, shortcuts or Shortcuts(), self._estimate.bytes_for(call, self.client.spec.compute_dtype))

    def call(self, plan: Plan, inputs: dict[str, Any], shortcuts: Shortcuts | None = None) -> Tensor:
        return self.call_each(plan, [self.job(inputs, shortcuts)])[0]

    def call_each(self, plan: Plan, jobs: Sequence[Job]) -> list[Tensor]:
        """The jobs run side by side as far as the plan allows. Their tensors, and the results, are on the CPU."""
        self.client.use(plan)
        return [each[0] for each in self.client.call_each(jobs, torch.device("cpu"))]

    def end_run(self) -> None:
        """Free what the run's calls have kept."""
        self.client.end_run()
        self._pool.rest()
