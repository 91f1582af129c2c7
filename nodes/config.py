from dataclasses import fields
from typing import Any

from comfy_api.latest import io

from ..dist_backend.config import DEFAULT_WATCHDOG_SECONDS, KERNELS, OFFLOADS, WATCHDOG_VARIABLE, ParallelConfig
from ..dist_backend.errors import InputError
from ..dist_backend.limits import MAX_WORKERS
from ..dist_backend.plan import make_plan

CATEGORY = "Parallel DiT"
Config = io.Custom("PARALLEL_DIT_CONFIG")

# xDiT's other options, with the value at which each asks for nothing.
_NOT_YET = {
    "data_parallel_degree": 1,
    "tensor_parallel_degree": 1,
    "pipefusion_parallel_degree": 1,
    "num_pipeline_patch": 0,
    "attn_layer_num_for_pp": "",
    "warmup_steps": 1,
}


class ParallelDiTConfig(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        default = ParallelConfig()
        return io.Schema(
            node_id="ParallelDiTConfig",
            display_name="Parallel DiT Config",
            category=CATEGORY,
            description="Chooses the GPUs and how they share the work. Without it, the loader uses every GPU.",
            # Saved workflows store these by position: add new ones last, and never remove or reorder any.
            inputs=[
                io.String.Input(
                    "devices",
                    default=default.devices,
                    optional=True,
                    tooltip="auto: every visible GPU, or the CPU if there is none. 0,2,3 or 0-3: those GPUs. "
                    "cpu: CPU workers.",
                ),
                io.Int.Input(
                    "ulysses_degree",
                    default=default.ulysses_degree,
                    min=0,
                    max=MAX_WORKERS,
                    optional=True,
                    tooltip="Workers that split the tokens and exchange heads. "
                    "0 takes the devices that the other settings leave.",
                ),
                io.Int.Input(
                    "ring_degree",
                    default=default.ring_degree,
                    min=1,
                    max=MAX_WORKERS,
                    optional=True,
                    tooltip="Workers that split the tokens and pass keys and values round. "
                    "Multiplies with ulysses_degree.",
                ),
                io.Boolean.Input(
                    "use_cfg_parallel",
                    default=default.use_cfg_parallel,
                    optional=True,
                    tooltip="Runs the prompt and the negative prompt on two groups of workers. "
                    "At CFG 1 both share the tokens.",
                ),
                io.Combo.Input(
                    "attention_kernel",
                    options=list(KERNELS),
                    default=default.attention_kernel,
                    optional=True,
                    advanced=True,
                    tooltip="auto takes the fastest exact kernel, or sage if ComfyUI was started with it. "
                    "sage is faster, but lossy.",
                ),
                io.Float.Input(
                    "watchdog_seconds",
                    default=default.watchdog_seconds,
                    min=0,
                    max=86400,
                    step=1,
                    optional=True,
                    advanced=True,
                    tooltip=f"Workers that make no progress for this long are ended. 0 means {WATCHDOG_VARIABLE}, "
                    f"or else {DEFAULT_WATCHDOG_SECONDS:g}.",
                ),
                io.Int.Input(
                    "fsdp_degree",
                    default=default.fsdp_degree,
                    min=1,
                    max=MAX_WORKERS,
                    optional=True,
                    tooltip="Workers that each weight is spread over. It must divide the number of workers. "
                    "At 1, weights are sharded only if they do not fit.",
                ),
                io.Combo.Input(
                    "offload",
                    options=list(OFFLOADS),
                    default=default.offload,
                    optional=True,
                    tooltip="model: the weights leave the GPUs after each run. sequential: each block is fetched as "
                    "it is needed. none: only what does not fit is offloaded.",
                ),
            ],
            outputs=[Config.Output(display_name="config")],
            # Otherwise ComfyUI drops an input that it does not know, and the user never learns of it.
            accept_all_inputs=True,
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        known = [field.name for field in fields(ParallelConfig)]
        for name, value in inputs.items():
            if name in _NOT_YET and value != _NOT_YET[name]:
                raise InputError(
                    f"Parallel DiT does not support {name} yet. Remove it, or set it to {_NOT_YET[name]!r}."
                )
            if name not in known and name not in _NOT_YET:
                raise InputError(f"ParallelDiTConfig has no input {name}. Its inputs are {', '.join(known)}.")
        config = ParallelConfig(**{name: inputs[name] for name in known if name in inputs})
        # So that degrees that do not fit are reported on this node.
        make_plan(config)
        return io.NodeOutput(config)
