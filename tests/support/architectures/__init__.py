"""A tiny model and a sampling job for each transformer class in ComfyUI's `supported_models`, and for five U-Nets.

Each has two or more blocks of each kind and, where the class allows, six heads.
"""

import json

from ..workflow import Workflow
from .audio import AUDIO
from .flux import FLUX_LIKE
from .image import IMAGE
from .pixel import PIXEL
from .record import Architecture
from .three_d import THREE_D
from .unet import UNET
from .video import VIDEO
from .wan import WAN

ARCHITECTURES: dict[str, Architecture] = IMAGE | FLUX_LIKE | PIXEL | VIDEO | WAN | AUDIO | THREE_D | UNET


def architecture_file(server, name):
    """The name of a checkpoint that ComfyUI loads as the class `name`. It is written at first use."""
    architecture, file = ARCHITECTURES[name], f"architecture_{name}.safetensors"
    if not (server.models / file).exists():
        model = {"class": name, "config": architecture.config, "blocks_kept": architecture.blocks_kept}
        metadata = {
            "shapes": {},
            "header": {"config": json.dumps({"transformer": architecture.config})},
            "narrowed": {"architecture": json.dumps(model)},
        }[architecture.source]
        description = model | {"prefix": architecture.prefix, "extra_weights": architecture.extra_weights}
        description["needs_fp32"] = architecture.needs_fp32
        server.ask(
            "TestWriteArchitecture", description=json.dumps(description), metadata=json.dumps(metadata), file=file
        )
    return file


class ArchitectureWorkflow(Workflow):
    def __init__(self, server, name, config, weight_dtype="default"):
        self.architecture = ARCHITECTURES[name]
        super().__init__(server, self.architecture, config, architecture_file(server, name), weight_dtype)

    def sample(self, class_type="KSampler", **changes):
        own = self.architecture.sampling if class_type == "KSampler" else {}
        return super().sample(class_type, **({"steps": 2} | own | changes))


def flow(server, name, config, **options):
    """A `Workflow` that has loaded this architecture and its inputs. It samples two steps unless told otherwise."""
    return ArchitectureWorkflow(server, name, config, **options)
