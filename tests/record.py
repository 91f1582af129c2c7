"""Rewrite `tests/recorded` from the stock loader of a real ComfyUI: `python tests/record.py`."""

import json
import tempfile

from support import recordings
from support.cases import CASES
from support.comfy import Server
from support.models import MODELS, RECORDED
from support.workflow import record

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        for name, model in MODELS.items():
            layout = server.ask("TestLayout", config=json.dumps(model.config))
            lines = (f"{json.dumps(key)}: {json.dumps(shape)}" for key, shape in layout.items())
            (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        for name in CASES:
            recordings.save(name, record(server, name))
            print("recorded", name)
