"""Writing `generate`'s results. No file that exists is ever opened."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError


def require_writable(folder: Path) -> None:
    try:
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Nothing can be written to {folder}: {error.strerror}. Give --output another folder."
        ) from None


def save(result: Tensor, output_type: str, folder: Path, stem: str, fps: int) -> Path:
    """Write one prompt's result: a latent, `[channels, height, width]` from 0 to 1, or frames of those."""
    suffix = ".safetensors" if output_type != "pil" else ".png" if result.ndim == 3 else ".mp4"
    with _new_file(folder, stem, suffix) as (path, file):
        if output_type != "pil":
            file.write(safetensors.torch.save({output_type: result.contiguous().cpu()}))
            return path
        pixels = (result.float().movedim(-3, -1) * 255).round().to("cpu", torch.uint8).contiguous().numpy()
        if result.ndim == 3:
            Image.fromarray(pixels).save(file, "PNG")
        else:
            _write_video(pixels, file, fps)
    return path


@contextlib.contextmanager
def _new_file(folder: Path, stem: str, suffix: str) -> Iterator[tuple[Path, IO[bytes]]]:
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            file = (path := folder / f"{stem}-{number:04}{suffix}").open("xb")
            break
    try:
        with file:
            yield path, file
    except BaseException:
        path.unlink()
        raise


def _write_video(frames: Any, file: IO[bytes], fps: int) -> None:
    import av

    with av.open(file, "w", format="mp4") as video:
        stream = video.add_stream("h264", rate=fps, options={"crf": "17"})
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())
