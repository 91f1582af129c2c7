"""Rewrite `tests/recorded`, the tiny models' layouts, from a real ComfyUI: `python tests/record.py [MODEL ...]`."""

import json
import sys
import tempfile

from support.comfy import Server
from support.models import MODELS, RECORDED, description

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(folder, gpus=0) as server:
        for name in sys.argv[1:] or MODELS:
            layout = server.ask("TestLayout", config=description(MODELS[name]))
            lines = (f"{json.dumps(key)}: {json.dumps(shape)}" for key, shape in layout.items())
            (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
