"""How the pool names a model."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ..protocol.values import dtype_name
from ..weights.header import read_header


@dataclass(frozen=True)
class ModelSpec:
    """One version of a file in one precision. Equal specs share their weights on the workers."""

    path: str
    stamp: str
    storage_dtype: torch.dtype
    compute_dtype: torch.dtype

    @classmethod
    def of(cls, path: str | Path, dtype: torch.dtype = torch.float32) -> "ModelSpec":
        """Checks the file's header, so that a bad file is refused before any worker starts."""
        header = read_header(str(Path(path).resolve()))
        header.require_unquantised()
        return cls(header.path, header.stamp, dtype, dtype)

    @property
    def key(self) -> str:
        return f"{self.path}|{self.stamp}|{dtype_name(self.storage_dtype)}|{dtype_name(self.compute_dtype)}"
