"""`parallel-dit convert`: making saved workflows parallel, or stock again."""

import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from ...nodes.workflows.convert import Conversion, parallelise, restore
from ...nodes.workflows.formats import NotAWorkflowError
from ..errors import InputError

_MARKS = (".parallel", ".stock")


def run(arguments: Namespace) -> int:
    files = list(_files(arguments))
    if len({target.resolve() for _, target, _ in files}) < len(files):
        raise InputError("Two of these workflows would be written to the same file. Convert them one at a time.")
    changed = failed = 0
    for source, target, is_named in files:
        try:
            result = _converted(source, arguments)
            if not arguments.dry_run and (result.changed or arguments.output):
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


def _files(arguments: Namespace) -> Iterator[tuple[Path, Path, bool]]:
    """Each workflow, where its conversion goes, and whether it was named itself and not found in a folder."""
    output, mark = arguments.output and arguments.output.expanduser(), f".{arguments.to}"
    for path in dict.fromkeys(each.expanduser() for each in arguments.paths):
        if not path.exists():
            raise InputError(f"There is no {path}. Give a workflow's JSON file, or a folder of them.")
        found = [path]
        if path.is_dir():
            found = sorted(each for each in path.rglob("*") if each.suffix.lower() == ".json" and each.is_file())
            # What an earlier run wrote is not converted again.
            if output and output.resolve() != path.resolve():
                found = [each for each in found if output.resolve() not in each.resolve().parents]
            elif not arguments.in_place:
                found = [each for each in found if not each.stem.endswith(mark)]
            if not found:
                raise InputError(f"{path} has no JSON files to convert.")
        for source in found:
            if output:
                target = output / source.relative_to(path if path.is_dir() else path.parent)
            elif arguments.in_place:
                target = source
            else:
                stem = Path(source.stem).stem if source.stem.endswith(_MARKS) else source.stem
                target = source.with_name(f"{stem}{mark}.json")
            yield source, target, source == path


def _converted(source: Path, arguments: Namespace) -> Conversion:
    try:
        workflow = json.loads(source.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"This is not JSON ({error}), so it was left as it is. Save it again.") from None
    return restore(workflow) if arguments.to == "stock" else parallelise(workflow, config=arguments.config)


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
    for each in result.kept:
        if all(model.node != each.node for model in result.models):
            yield f"{each.title} #{each.node} is left alone. {each.text}"
    if result.configs:
        choices = ", ".join(f"{each.node} ({each.title})" for each in result.configs)
        yield f"No config was connected, as there are several. Choose one with --config: {choices}."
