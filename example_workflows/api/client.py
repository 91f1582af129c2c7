"""Queue flux.json on a running ComfyUI, and save its picture: python client.py "a red fox in the snow"."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--server", default="http://127.0.0.1:8188")
parser.add_argument("--size", type=int, default=1024)
arguments = parser.parse_args()


def ask(route: str, body: Any = None) -> bytes:
    request = Request(
        arguments.server + route, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with urlopen(request, timeout=60) as response:
            return response.read()
    except OSError as error:
        sys.exit(f"{request.full_url}: {error.read().decode() if isinstance(error, HTTPError) else error}")


workflow = json.loads(Path(__file__).with_name("flux.json").read_text())
workflow["5"]["inputs"]["text"] = arguments.prompt
workflow["7"]["inputs"] |= {"width": arguments.size, "height": arguments.size}
job = json.loads(ask("/prompt", {"prompt": workflow}))["prompt_id"]
while not (history := json.loads(ask(f"/history/{job}"))):
    status = json.loads(ask("/parallel_dit/status"))
    print(status["phase"]["text"] if status["phase"] else status["run"] or status["state"], flush=True)
    time.sleep(1)
if history[job]["status"]["status_str"] != "success":
    event, details = history[job]["status"]["messages"][-1]
    sys.exit(details.get("exception_message", event))
for image in history[job]["outputs"]["10"]["images"]:
    path = Path(f"{job[:8]}-{Path(image['filename']).name}")
    path.write_bytes(ask(f"/view?{urlencode(image)}"))
    print(f"Saved {path}")
