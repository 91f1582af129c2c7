"""Rewrite `tests/recorded` from the stock loader of a real ComfyUI: `python tests/record.py [CASE ...]`."""

import json
import sys
import tempfile

from support import recordings
from support.cases import CASES
from support.comfy import Server
from support.models import MODELS, RECORDED, description
from support.workflow import record

if __name__ == "__main__":
    cases = sys.argv[1:] or CASES
    with tempfile.TemporaryDirectory() as folder, Server(folder, gpus=0) as server:
        for name in {CASES[each].model for each in cases} if sys.argv[1:] else MODELS:
            layout = server.ask("TestLayout", config=description(MODELS[name]))
            lines = (f"{json.dumps(key)}: {json.dumps(shape)}" for key, shape in layout.items())
            (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        for name in cases:
            recordings.save(name, record(server, name))
            print("recorded", name)
