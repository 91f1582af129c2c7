"""Reading a workflow from its JSON file, or from a picture or video that ComfyUI has saved it in."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import av
from PIL import Image

from ...dist_backend.errors import InputError
from .formats import NotAWorkflowError

_PICTURES = (".png", ".webp")
# Naming the container keeps FFmpeg from taking a file for a playlist, and opening what that lists.
_VIDEOS = {".mp4": "mov", ".mov": "mov", ".m4v": "mov", ".webm": "matroska", ".mkv": "matroska"}
MEDIA = (*_PICTURES, *_VIDEOS)


def is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA


def read_workflow(path: Path) -> Any:
    """Of a picture or video, the editor's form if it has that, and else the API's."""
    if not is_media(path):
        return _parsed(path.read_bytes(), "This is")
    tags = _picture_tags(path) if path.suffix.lower() in _PICTURES else _video_tags(path)
    if tags.get("workflow"):
        return _parsed(tags["workflow"], "The workflow in it is")
    if not tags.get("prompt"):
        raise NotAWorkflowError(
            "There is no workflow in this file. Many sites and editors strip it, so use the file that ComfyUI saved."
        )
    prompt = _parsed(tags["prompt"], "The workflow in it is")
    for node in prompt.values() if isinstance(prompt, dict) else ():
        if isinstance(node, dict):
            # The run that saved the file has left this. It may be NaN, which is not JSON.
            node.pop("is_changed", None)
    return prompt


def _parsed(text: Any, subject: str) -> Any:
    try:
        return json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, RecursionError) as error:
        raise InputError(f"{subject} not JSON ({error}). Save or export it again.") from None


def _picture_tags(path: Path) -> Mapping[str, Any]:
    try:
        with Image.open(path) as image:
            tags = dict(getattr(image, "text", {}))
            # An animated PNG has its texts in chunks of ComfyUI's own, and a WebP in its EXIF data.
            chunks = (each[1].partition(b"\0") for each in getattr(image, "private_chunks", ()) if each[0] == b"comf")
            tags |= {name.decode("latin-1"): text for name, _, text in chunks}
            texts = (each.partition(":") for each in image.getexif().values() if isinstance(each, str))
            return tags | {name.lower(): text for name, _, text in texts}
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"This picture cannot be read ({error}). Download or save it again.") from None


def _video_tags(path: Path) -> Mapping[str, Any]:
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", _VIDEOS[path.suffix.lower()], metadata_errors="replace") as video,
        ):
            tags = {name.lower(): text for name, text in video.metadata.items()}
    except av.FFmpegError as error:
        raise InputError(f"This video cannot be read ({error.strerror}). Download or save it again.") from None
    # Video Helper Suite puts both forms in the comment.
    comment = tags.get("comment", "")
    return (_parsed(comment, "The workflow in it is") if comment.startswith('{"') else {}) | tags
