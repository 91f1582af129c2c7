"""Taking our loaders and Apply Parallel DiT out of a workflow again."""

from typing import Any

from .forecast import PICKLES
from .formats import Opened
from .graph import Node, model_sources
from .kinds import APPLY, LOADER, STOCK
from .other_loaders import former_values
from .report import Conversion, Host, Remark
from .sources import file_of
from .to_parallel import instances_of

_NEED_OUR_LOADER = ("ParallelDiTStepCache", "ParallelDiTFastAttention")


def to_stock(opened: Opened, host: Host, result: Conversion) -> None:
    nodes, prompt = opened.read(), opened.prompt or host.prompt
    needed_by = {at: kind for kind in _NEED_OUR_LOADER for at in model_sources(nodes, kind)}
    for ids in instances_of(nodes, [at for at, node in nodes.items() if node.kind in (*STOCK, APPLY)]):
        at, node = ids[0], nodes[ids[0]]
        if node.kind == APPLY:
            if reason := next(filter(None, (_needs_ours(node, needed_by.get(each), None) for each in ids)), None):
                result.kept.append(Remark(at, host.title(node), "", reason))
            else:
                result.changed.append(Remark(at, host.title(node), "", "Removed."))
                opened.remove_apply(at, node)
            continue
        files = [file_of(node, prompt.get(each, {}).get("inputs", {})) for each in ids]
        former = opened.former_kind(node) or ""
        values = None if set(node.inputs) - {"config"} or node.path else _former_values(node, former, files[0])
        # A subgraph's instances share one saved loader, so none of them may need ours.
        reasons = (
            _needs_ours(node, needed_by.get(each), None if values else file)
            for each, file in zip(ids, files, strict=True)
        )
        if reason := next(filter(None, reasons), None):
            result.kept.append(Remark(at, host.title(node), files[0] or "", reason))
            continue
        kind, text = former if values else STOCK[node.kind], "Its config was disconnected." * ("config" in node.inputs)
        result.changed.append(Remark(at, host.title(node, kind), files[0] or "", text))
        if values:
            opened.put_back_loader(node, values)
        else:
            opened.to_stock(node, kind)
    opened.tidy()


def _former_values(node: Node, kind: str, file: str | None) -> dict[str, Any] | None:
    if not kind:
        return None
    inputs = node.saved.get("inputs")
    return former_values(kind, file, inputs["weight_dtype"] if isinstance(inputs, dict) else node.widgets[1])


def _needs_ours(node: Node, needed_by: str | None, file: str | None) -> str | None:
    if needed_by:
        this = "node" if node.kind == APPLY else "loader"
        return f"{needed_by} needs this {this}. Remove or bypass that node first."
    if node.kind == LOADER and file and not file.lower().endswith((".safetensors", ".sft", *PICKLES)):
        return "The stock loader reads neither GGUF files nor folders."
    return None
