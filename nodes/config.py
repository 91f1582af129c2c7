from typing import Any

from comfy_api.latest import io

from ..dist_backend.planning.config import (
    DEFAULT_WATCHDOG_SECONDS,
    EXCHANGES,
    KERNELS,
    OFFLOADS,
    RANGES,
    WATCHDOG_VARIABLE,
    ParallelConfig,
)
from ..dist_backend.planning.config_json import from_inputs
from ..dist_backend.utils.envs import POOLS_VARIABLE
from .bridge.devices import plan_in_comfyui

CATEGORY = "Parallel DiT"
Config = io.Custom("PARALLEL_DIT_CONFIG")


def _whole_number(name: str, tooltip: str, advanced: bool = False) -> io.Int.Input:
    least, most = RANGES[name]
    default = getattr(ParallelConfig, name)
    return io.Int.Input(name, default=default, min=least, max=most, optional=True, advanced=advanced, tooltip=tooltip)


def _switch(name: str, tooltip: str) -> io.Boolean.Input:
    return io.Boolean.Input(name, default=getattr(ParallelConfig, name), optional=True, advanced=True, tooltip=tooltip)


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
                _whole_number(
                    "ulysses_degree",
                    "How many workers split the tokens and exchange attention heads. "
                    "0 uses the devices that the other settings leave free, in the fastest way that is exact.",
                ),
                _whole_number(
                    "ring_degree",
                    "How many workers split the tokens and pass keys and values round. Multiplies with ulysses_degree.",
                ),
                io.Boolean.Input(
                    "use_cfg_parallel",
                    default=default.use_cfg_parallel,
                    optional=True,
                    tooltip="Runs the prompt and the negative prompt on two groups of workers. "
                    "At CFG 1 there is no negative prompt, and the groups split the tokens instead.",
                ),
                io.Combo.Input(
                    "attention_kernel",
                    options=list(KERNELS),
                    default=default.attention_kernel,
                    optional=True,
                    advanced=True,
                    tooltip="auto times the exact kernels and takes the fastest, or sage if ComfyUI was started with "
                    "sage attention. The sage kernels are faster, but lossy.",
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
                _whole_number(
                    "fsdp_degree",
                    "How many workers share each weight, to save memory. It must divide the number of workers. "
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
                _whole_number(
                    "data_parallel_degree",
                    "How many groups of workers take different batch items, variations or prompts.",
                ),
                _whole_number(
                    "tensor_parallel_degree",
                    "How many workers split each layer's matrices. It saves memory, and needs a fast link.",
                    advanced=True,
                ),
                _whole_number(
                    "pipefusion_parallel_degree",
                    "How many pipeline stages share the model's blocks. It saves memory, and works on a slow link. "
                    "LOSSY: after warmup_steps, attention reads keys that are one step old.",
                    advanced=True,
                ),
                _whole_number(
                    "num_pipeline_patch",
                    "PipeFusion: how many chunks the picture is cut into for the stages. 0 means one for each stage. "
                    "More keep the stages busier, and 1 is exact.",
                    advanced=True,
                ),
                io.String.Input(
                    "attn_layer_num_for_pp",
                    default=default.attn_layer_num_for_pp,
                    optional=True,
                    advanced=True,
                    tooltip="PipeFusion: the number of blocks in each stage, such as 20,20. Empty balances them.",
                ),
                _whole_number(
                    "warmup_steps",
                    "PipeFusion: how many steps run exactly at the start. More is slower, and closer to exact.",
                    advanced=True,
                ),
                _switch(
                    "share_by_speed",
                    "A faster GPU gets more of the tokens and heads. When off, every GPU gets an equal share.",
                ),
                _switch("exchange_8bit", "LOSSY: the workers exchange attention data in 8 bits. For very slow links."),
                _switch(
                    "use_profiler", "Writes a Chrome trace of each run's first four model calls to output/parallel_dit."
                ),
                io.String.Input(
                    "pool",
                    default=default.pool,
                    optional=True,
                    advanced=True,
                    tooltip=f"To run on other machines, a pool's name from {POOLS_VARIABLE}. Empty uses this machine.",
                ),
                _switch(
                    "strict",
                    "Makes it an error if the model cannot run on the workers. When off, it then runs as with "
                    "the stock loader, on one GPU, with a warning.",
                ),
                io.Combo.Input(
                    "exchange",
                    options=["auto", *EXCHANGES],
                    default=default.exchange,
                    optional=True,
                    advanced=True,
                    tooltip="What the workers send under Ulysses. All are exact. With auto, the planner picks from the "
                    "measured link if ulysses_degree is 0, and otherwise they send qkv.",
                ),
            ],
            outputs=[Config.Output(display_name="config")],
            # Otherwise ComfyUI drops an input that it does not know, and the user never learns of it.
            accept_all_inputs=True,
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        config = from_inputs(inputs)
        # So that degrees that do not fit are reported on this node.
        plan_in_comfyui(config)
        return io.NodeOutput(config)
