"""`parallel-dit convert`: making saved workflows parallel, or stock again."""

import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...nodes.workflows.convert import Conversion, parallelise, restore
from ...nodes.workflows.files import MEDIA, is_media, read_workflow
from ...nodes.workflows.formats import NotAWorkflowError
from ..errors import InputError

_MARKS = (".parallel", ".stock")


class _File(NamedTuple):
    source: Path
    # Where its conversion goes: the first of these that no other file of this run has taken.
    targets: tuple[Path, ...]
    # False if it was found in a folder.
    is_named: bool


def run(arguments: Namespace) -> int:
    files, taken = list(_files(arguments)), set[Path]()
    changed = failed = 0
    for source, targets, is_named in files:
        try:
            result = _converted(source, arguments)
            if result.changed or arguments.output:
                target = _choose(result, source, targets, taken, arguments.overwrite)
                taken.add(target.resolve())
                if not arguments.dry_run:
                    _write(result, source, target)
        except (InputError, OSError) as error:
            is_skipped = isinstance(error, NotAWorkflowError) and not is_named
            print(f"{source}: {'skipped, as it is not a workflow.' if is_skipped else error}", file=sys.stderr)
            failed += not is_skipped
            continue
        changed += bool(result.changed)
        print(f"{source}: " + (f"{len(result.changed)} node(s) changed" if result.changed else "nothing to change"))
        for line in _details(result):
            print(f"  {line}")
        if result.changed and not arguments.dry_run:
            print(f"  Written to {target}")
    done = "would be converted" if arguments.dry_run else "converted"
    print(f"{changed} of {len(files)} file(s) {done}" + (f", and {failed} failed." if failed else "."))
    return 1 if failed else 0


def _files(arguments: Namespace) -> Iterator[_File]:
    output, mark = arguments.output and arguments.output.expanduser(), f".{arguments.to}"
    kinds = (".json",) if arguments.in_place else (".json", *MEDIA)
    for path in dict.fromkeys(each.expanduser() for each in arguments.paths):
        if not path.exists():
            raise InputError(f"There is no {path}. Give a workflow, a picture or video that has one, or a folder.")
        found = [path]
        if path.is_dir():
            found = sorted(each for each in path.rglob("*") if each.suffix.lower() in kinds and each.is_file())
            # What an earlier run wrote is not converted again.
            if output and output.resolve() != path.resolve():
                found = [each for each in found if output.resolve() not in each.resolve().parents]
            elif not arguments.in_place:
                found = [each for each in found if not each.stem.endswith(mark)]
            if not found:
                raise InputError(f"{path} has no file to convert. Those are: {', '.join(kinds)}.")
        for source in found:
            whole = source.name if is_media(source) else source.stem
            if output:
                target = output / source.relative_to(path if path.is_dir() else path.parent)
                targets = (
                    target.with_suffix(".json") if is_media(source) else target,
                    target.with_name(f"{whole}.json"),
                )
            elif arguments.in_place:
                targets = (source, source)
            else:
                stem = Path(source.stem).stem if source.stem.endswith(_MARKS) else source.stem
                targets = (source.with_name(f"{stem}{mark}.json"), source.with_name(f"{whole}{mark}.json"))
            yield _File(source, targets, source == path)


def _converted(source: Path, arguments: Namespace) -> Conversion:
    if arguments.in_place and is_media(source):
        raise InputError("A picture or video is never changed. Leave out --in-place, to get a JSON file beside it.")
    workflow = read_workflow(source)
    return restore(workflow) if arguments.to == "stock" else parallelise(workflow, config=arguments.config)


def _choose(result: Conversion, source: Path, targets: Sequence[Path], taken: set[Path], overwrites: bool) -> Path:
    for target in targets:
        with suppress(InputError, OSError):
            if read_workflow(target) == result.workflow:
                return target
        if target.resolve() in taken:
            continue
        if target.exists() and not overwrites and not target.samefile(source):
            raise InputError(f"{target} is there and differs, so it was left as it is. Add --overwrite to replace it.")
        return target
    raise InputError(f"Another workflow has just been written to {targets[-1]}. Convert this one to another folder.")


def _write(result: Conversion, source: Path, target: Path) -> None:
    """By way of a second file, so that a full disk cannot cost the only copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target = target.resolve()
    draft = target.with_name(f"{target.name}.part")
    try:
        text = json.dumps(result.workflow, indent=2, ensure_ascii=False)
        draft.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
        shutil.copymode(source, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _details(result: Conversion) -> Iterator[str]:
    for model in result.models:
        outcome = "in parallel." if model.parallel else f"as stock. {model.reason}"
        yield f"{model.title} #{model.node}{f' ({model.file})' * bool(model.file)} runs {outcome}"
        yield from [f"  {model.note}"] * bool(model.note)
    for each in result.kept:
        if all(model.node != each.node for model in result.models):
            yield f"{each.title} #{each.node} is left alone. {each.text}"
    if result.configs:
        choices = ", ".join(f"{each.node} ({each.title})" for each in result.configs)
        yield f"No config was connected, as there are several. Choose one with --config: {choices}."
