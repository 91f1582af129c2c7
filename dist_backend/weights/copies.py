"""Finding this machine's copy of another machine's model, and telling whether it is the same to the last byte."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from ..planning.config import cache_folder
from .files import read_part
from .header import stamp_of

# Called for each piece that is read. It may raise, to cancel.
OnPiece = Callable[[], object]
_PIECE_BYTES = 16 * 2**20


def files_of(path: str) -> list[Path]:
    """The files that loading the model reads. A folder may also hold it in other precisions, which are left out."""
    if not os.path.isdir(path):
        return [Path(path)]
    shards = {extent.path for weight in read_part(path, "").entries.values() for extent in weight.data.extents}
    return [*map(Path, sorted(shards)), *Path(path).glob("config.json")]


def size_of(path: str) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def digest_of(path: str, on_piece: OnPiece) -> str:
    return hashlib.sha256("".join(_file_digest(file, on_piece) for file in files_of(path)).encode()).hexdigest()


def find_copy(name: str, size: int, digest: str, folders: Sequence[str], on_piece: OnPiece) -> str:
    """The path of a copy. `name` is the model's base name. An error's text is written to follow the machine's name."""
    differing = []
    for path in _paths_named(name, folders, on_piece):
        with contextlib.suppress(InputError, OSError):
            if size_of(path) == size and digest_of(path, on_piece) == digest:
                return path
        differing.append(path)
    if differing:
        raise InputError(f"has a copy of {name} that differs from the client's: {differing[0]}. Copy it there again.")
    raise InputError(f"has no {name} under {' or '.join(folders)}. Copy it there, or add its folder to --models.")


def _paths_named(name: str, folders: Sequence[str], on_piece: OnPiece) -> Iterator[str]:
    seen = set()
    for folder in folders:
        for parent, inside, files in os.walk(folder, followlinks=True):
            on_piece()
            if (real := os.path.realpath(parent)) in seen:
                inside.clear()
            elif name in (*inside, *files):
                yield os.path.join(parent, name)
            seen.add(real)


def _file_digest(file: Path, on_piece: OnPiece) -> str:
    """The file's SHA-256. It is saved in the cache folder, and reused for as long as the file is unchanged."""
    version = f"{file.resolve()} {stamp_of(file.stat())}"
    kept = cache_folder() / "digests" / hashlib.sha256(os.fsencode(version)).hexdigest()[:32]
    with contextlib.suppress(OSError, UnicodeError):
        if len(text := kept.read_text()) == 64:
            return text
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while piece := stream.read(_PIECE_BYTES):
            on_piece()
            digest.update(piece)
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(digest.hexdigest())
    return digest.hexdigest()
