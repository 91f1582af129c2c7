"""The environment variables that define pools on other machines. A workflow can only choose a pool by name."""

import os
import re
from pathlib import Path

from ..errors import InputError, name_some

POOLS_VARIABLE = "PARALLEL_DIT_POOLS"
SECRET_VARIABLE = "PARALLEL_DIT_SECRET"
SECRET_FILE_VARIABLE = "PARALLEL_DIT_SECRET_FILE"
DEFAULT_PORT = 29600
# An agent tells its worker these: where the other machines reach it, and the folders of its models and its ComfyUI.
ADDRESS_VARIABLE = "PARALLEL_DIT_WORKER_ADDRESS"
MODELS_VARIABLE = "PARALLEL_DIT_WORKER_MODELS"
COMFYUI_VARIABLE = "PARALLEL_DIT_WORKER_COMFYUI"
# With the store that torchrun shares by default, a machine that comes back waits for keys that nobody writes again.
UNSHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_SHORTEST_SECRET = 16


def address_of(name: str) -> tuple[str, int]:
    pools = {}
    for entry in filter(None, re.split(r"[\s,;]+", re.sub(r"\s*=\s*", "=", os.environ.get(POOLS_VARIABLE, "")))):
        match = re.fullmatch(r"([\w.-]+)=([\w.-]+)(?::([0-9]{1,5}))?", entry)
        if not match or not 0 < int(match[3] or DEFAULT_PORT) < 2**16:
            raise InputError(f"{POOLS_VARIABLE} has {entry!r:.80}. Write each pool as name=host or name=host:port.")
        pools[match[1].lower()] = match[2], int(match[3] or DEFAULT_PORT)
    if name not in pools:
        known = f"Choose {name_some(sorted(pools), 8)}" if pools else f"Have the operator name it in {POOLS_VARIABLE}"
        raise InputError(f"There is no pool called {name!r:.80}. {known}, or leave pool empty for this machine.")
    return pools[name]


def read_secret() -> bytes:
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if not secret and (file := os.environ.get(SECRET_FILE_VARIABLE, "").strip()):
        try:
            secret = Path(file).expanduser().read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", "it is not UTF-8 text")
            raise InputError(f"The file that {SECRET_FILE_VARIABLE} names cannot be read: {why}. Mend it.") from None
    if len(secret) < _SHORTEST_SECRET:
        raise InputError(
            f"A pool needs a shared secret of at least {_SHORTEST_SECRET} characters. Put it in {SECRET_VARIABLE}, or "
            f"in a file that {SECRET_FILE_VARIABLE} names. `openssl rand -hex 32` makes one."
        )
    return secret.encode()
