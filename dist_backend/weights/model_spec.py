"""How the pool names a model."""

from collections.abc import Collection, Mapping
from dataclasses import field
from pathlib import Path

import torch

from ..protocol.codec import Struct
from .files import read_header
from .formats import FORMATS, require_known
from .quantisation import INTEGER_FORMATS


class ModelSpec(Struct):
    """One version of a file in one precision. Equal specs share their weights on the workers."""

    path: str
    stamp: str
    storage_dtype: torch.dtype
    compute_dtype: torch.dtype
    # The quantised formats whose kernels may round a layer's input too, where the device has them.
    fast: tuple[str, ...] = ()
    # comfy-kitchen may use its Triton kernels.
    triton: bool = False
    # The path and the stamp of a ControlNet whose layers become a part of the model.
    addon: tuple[str, str] | None = None
    # Tensors of the file that the model is known not to use. The workers refuse any other that it has no parameter for.
    spare: Collection[str] = field(default=(), repr=False, compare=False)
    # Set for a model that an engine runs: what tells it from any other.
    engine: str | None = None
    # Whether ComfyUI would load it with dynamic VRAM, and by its names the dtypes in which it would then keep weights.
    is_dynamic: bool = False
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(
        cls, path: str | Path, dtype: torch.dtype = torch.float32, fast: bool = False, spare: Collection[str] = ()
    ) -> "ModelSpec":
        """Checks the file's header, so that a bad file is refused before any worker starts.

        With `fast`, quantised layers use the kernels that ComfyUI would on this machine.
        """
        header = read_header(str(Path(path).resolve()))
        require_known(header.without(spare))
        formats = tuple(FORMATS) if torch.cuda.is_available() else INTEGER_FORMATS
        return cls(header.path, header.stamp, dtype, dtype, formats if fast else (), spare=spare)

    @property
    def key(self) -> str:
        return repr(self)
