"""Fitting a config to the devices of the machine that ComfyUI runs on."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import comfy.model_management as management
from comfy.cli_args import args
from comfy_execution.graph_utils import is_link

from ...dist_backend.errors import ParallelDiTError
from ...dist_backend.planning.config import ParallelConfig, idle_seconds
from ...dist_backend.planning.config_json import default_config, from_inputs
from ...dist_backend.planning.parsing import parse_devices
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import plan_for
from ...dist_backend.utils import system
from ...dist_backend.utils.devices import ALL_GPUS_VARIABLE, gpu_count, unusable_accelerator
from ...dist_backend.utils.requirements import require_all
from .prompt_graph import needed_nodes

_VISIBLE = "CUDA_VISIBLE_DEVICES"
MODEL_NODES = ("ParallelDiTLoader", "ParallelDiTCheckpointLoader", "ParallelDiTApply")


def plan_in_comfyui(config: ParallelConfig) -> Plan:
    require_all()
    # So that a bad value is reported with the other settings.
    idle_seconds()
    if parse_devices(config.devices) == "auto" and not config.pool_name and not gpu_count():
        if (kind := management.get_torch_device().type) != "cpu":
            raise unusable_accelerator(kind)
        # ComfyUI itself runs on the CPU, whatever else the machine has.
        config = replace(config, devices="cpu")
    return plan_for(config)


def plans_of_models(prompt_ids: Collection[str]) -> list[Plan]:
    """The plans that these running prompts give their models, whether or not the loaders have run yet.

    A config that other nodes compute is left out, and so is a faulty one, which its own node reports.
    """
    plans, nodes = [], needed_nodes(prompt_ids)
    for node in nodes.values():
        with suppress(ParallelDiTError):
            if node.get("class_type") in MODEL_NODES and (config := _config_of(node, nodes)):
                plans.append(plan_in_comfyui(config))
    return plans


def _config_of(loader: Mapping[str, Any], prompt: Mapping[str, Any]) -> ParallelConfig | None:
    def constant(value: Any) -> Any:
        source = prompt.get(value[0], {}) if is_link(value) else {}
        is_primitive = str(source.get("class_type")).startswith("Primitive")
        return source.get("inputs", {}).get("value", value) if is_primitive else value

    if not is_link(link := loader.get("inputs", {}).get("config")):
        return default_config()
    node = prompt.get(link[0], {})
    inputs = {name: constant(value) for name, value in node.get("inputs", {}).items()}
    is_known = node.get("class_type") == "ParallelDiTConfig" and not any(map(is_link, inputs.values()))
    return from_inputs(inputs) if is_known else None


def show_workers_the_hidden_gpus() -> None:
    """On Windows, ComfyUI hides all but GPU 0 from itself unless it is told otherwise. The workers still use them all.

    A ComfyUI that restarts in place inherits the hiding as if it had been asked for, and our variable with it.
    """
    was_asked = (args.cuda_device, args.default_device, system.variable_at_start(_VISIBLE)) != (None, None, None)
    if system.IS_WINDOWS and not was_asked and os.environ.get(_VISIBLE) == "0":
        os.environ.setdefault(ALL_GPUS_VARIABLE, "1")
