"""The flags of `parallel-dit generate`, most of which are xDiT's."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from ..planning.approximations import FastAttention
from ..utils.limits import MAX_STEPS
from .parsing import amount, count, number, whole_number

_SIDE = whole_number(16, 16384)


def add_flags(parser: ArgumentParser) -> None:
    def switch(name: str, meaning: str) -> None:
        add(name, action="store_true", help=meaning)

    add = parser.add_argument_group("the model").add_argument
    add("--model", default="PixArt-alpha/PixArt-XL-2-1024-MS", help="a hub name or a folder (default: %(default)s)")
    add("--download-dir", type=Path, help="where hub models are kept (default: the hub's cache)")
    switch("--trust-remote-code", "run Python code that comes with the model")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on GPUs, else float32")
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add("--lora", **files, help="LoRAs in safetensors")
    add("--low-noise-lora", **files, help="Wan 2.2: LoRAs for the second transformer")
    add("--lora-scale", type=number, nargs="+", default=[1.0], help="one for all the LoRAs, or one for each")

    add = parser.add_argument_group("what to make; the pipeline's own defaults fill what is left out").add_argument
    add("--prompt", nargs="+", required=True, help="one result for each")
    add("--negative-prompt", nargs="*", default=[], help="one for all the prompts, or one for each")
    add("--image", "--img-file-path", type=Path, help="the picture to start from")
    add("--last-image", type=Path, help="Wan: the picture to end on, with --image")
    add("--height", type=_SIDE)
    add("--width", type=_SIDE)
    add("--num-frames", type=whole_number(1, MAX_STEPS))
    add("--num-inference-steps", type=whole_number(1, MAX_STEPS))
    add("--guidance-scale", type=amount)
    add("--true-cfg-scale", type=amount, help="Flux: the guidance against a negative prompt")
    add("--strength", type=amount, help="Flux: how much of --image to replace, up to 1")
    add("--max-sequence-length", type=whole_number(2, 4096), help="tokens of the prompt that are read")
    switch("--no-use-resolution-binning", "PixArt: sample at the very size, and not at the nearest trained one")
    add("--seed", type=whole_number(0, 2**64 - 1), nargs="+", default=[42], help="the prompts are made with each")
    add("--num-images-per-prompt", "--num-videos-per-prompt", type=whole_number(1, 1024), default=1)
    add("--output-type", choices=("pil", "latent", "pt"), default="pil", help="PNG or MP4, or a tensor in safetensors")
    add("--output", type=Path, default=Path("parallel-dit-output"), help="the folder (default: %(default)s)")
    add("--fps", type=whole_number(1, 240), default=16, help="of an MP4 (default: %(default)s)")

    add = parser.add_argument_group("how the workers share it").add_argument
    add("--pool", default="", help="a pool of other machines, by its name")
    add("--ulysses-degree", type=whole_number(0), default=0, help="0, the default, leaves the rest to the planner")
    for axis in ("ring", "data-parallel", "tensor-parallel", "pipefusion-parallel", "fsdp"):
        add(f"--{axis}-degree", type=count, default=1)
    switch("--use-cfg-parallel", "the prompt and the negative prompt go to two groups")
    add("--split-scheme", choices=("row",), default="row", help="tensor parallel cuts the rows that make heads")
    add("--num-pipeline-patch", type=count, default=0)
    add("--attn-layer-num-for-pp", nargs="*", default=[], help="blocks in each stage")
    add("--warmup-steps", type=whole_number(0), default=1, help="PipeFusion's exact steps; the first always is")
    switch("--use-parallel-vae", "all the workers share the VAE's work; otherwise one does it")

    add = parser.add_argument_group("speed and memory").add_argument
    switch("--use-torch-compile", "compile the blocks with Inductor")
    switch("--use-onediff", "says that OneDiff cannot run, and does as --use-torch-compile")
    switch("--use-cuda-graph", "record and replay the blocks")
    switch("--use-profiler", "write a Chrome trace to the output folder")
    switch("--use-fp8-t5-encoder", "LOSSY: keep T5's matrices in 8 bits")
    switch("--enable-model-cpu-offload", "each model is on the GPUs only while it is needed")
    switch("--enable-sequential-cpu-offload", "each block is on the GPUs only while it is needed")
    switch("--enable-tiling", "the VAE takes a tile at a time")
    switch("--enable-slicing", "the VAE takes a picture at a time")
    switch("--use-fbcache", "LOSSY: the first-block cache")
    switch("--use-fast-attn", "LOSSY: DiTFastAttn, with the flags below")
    add("--n-calib", type=count, default=FastAttention.n_calib, help="samplings to calibrate from")
    add("--threshold", type=amount, default=FastAttention.threshold, help="0 is exact")
    add("--window-size", type=count, default=FastAttention.window_size)
    add("--coco-path", type=Path, help="COCO's captions, to calibrate on (default: the prompts)")
    switch("--use-cache", "reuse a saved calibration")
