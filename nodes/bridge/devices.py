"""Fitting a config to the devices of the machine that ComfyUI runs on."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import comfy.model_management as management
from comfy.cli_args import args

from ...dist_backend.planning.config import ParallelConfig
from ...dist_backend.planning.parsing import parse_devices
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import plan_for
from ...dist_backend.utils.devices import ALL_GPUS_VARIABLE, gpu_count, unusable_accelerator
from ...dist_backend.utils.requirements import require_all


def plan_in_comfyui(config: ParallelConfig) -> Plan:
    require_all()
    if hides_gpus_unasked(vars(sys.modules["__main__"]), vars(args), os.environ):
        os.environ.setdefault(ALL_GPUS_VARIABLE, "1")
    if parse_devices(config.devices) == "auto" and not config.pool_name and not gpu_count():
        if (kind := management.get_torch_device().type) != "cpu":
            raise unusable_accelerator(kind)
        # ComfyUI itself runs on the CPU, whatever else the machine has.
        config = replace(config, devices="cpu")
    return plan_for(config)


def hides_gpus_unasked(main: Mapping[str, Any], flags: Mapping[str, Any], environment: Mapping[str, str]) -> bool:
    """Whether ComfyUI hid all but GPU 0 by itself, as it does on Windows. The workers should then still see them all.

    ComfyUI's main.py keeps the earlier value of CUDA_VISIBLE_DEVICES in `cuda_visibility`.
    """
    told = main.get("cuda_visibility", ""), flags.get("cuda_device"), flags.get("default_device")
    return told == (None, None, None) and environment.get("CUDA_VISIBLE_DEVICES") == "0"
