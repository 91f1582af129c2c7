"""The least versions of the libraries that installing the pack leaves alone. Too old a one is refused by name."""

import functools
import logging
import sys
from importlib import metadata

from packaging.version import Version

from ..errors import InputError

_UPDATE_COMFYUI = "Update ComfyUI and its requirements, which choose the version."
_INSTALL = f"Install the pack's requirements: {sys.executable} -m pip install -r requirements.txt"
# The least version, and the remedy.
LEAST = {
    "torch": ("2.8", "Install a later one that is built for your GPU."),
    "comfy-kitchen": ("0.2.16", _UPDATE_COMFYUI),
    "diffusers": ("0.39", _INSTALL),
    "nvidia-ml-py": ("12", _INSTALL),
}
FIRST_UNTESTED_DIFFUSERS = "0.44"


def require(package: str, least: str, needed_by: str = "Parallel DiT") -> None:
    remedy = LEAST[package][1]
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"{needed_by} needs {package}, which is not installed. {_INSTALL}") from None
    if Version(found).release < Version(least).release:
        raise InputError(f"{needed_by} needs {package} {least} or later, and this is {found}. {remedy}")


@functools.cache
def require_all() -> None:
    for package, (least, _) in LEAST.items():
        require(package, least)
    if Version(found := metadata.version("diffusers")).release >= Version(FIRST_UNTESTED_DIFFUSERS).release:
        logging.warning("Parallel DiT has not been tested with diffusers %s, and may fail. %s", found, _INSTALL)
