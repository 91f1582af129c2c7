"""Swapping a workflow's loaders for ours, adding Apply Parallel DiT after the others, and connecting a config."""

import re
from dataclasses import replace

from ...dist_backend.errors import InputError
from . import forecast
from .alternatives import template_for
from .forecast import Forecast
from .formats import Opened
from .graph import Node, downstream
from .kinds import APPLY, CONFIG, HELPERS, LOADER, PARALLEL, STOCK, TITLES
from .other_loaders import replacement
from .report import Choice, Conversion, Host, ModelReport, Remark
from .sources import apply_point, file_of, is_loader, model_sources, own_models

_NOT_LINKED = "Its MODEL output is not connected. If its model travels in a pipe, unpack it and convert again."
_PLACEMENT_REPLACED = "Parallel DiT's placement on the GPUs replaces this loader's device, donor and virtual VRAM."


def instances_of(nodes: dict[str, Node], chosen: list[str]) -> list[list[str]]:
    """The ids of each saved node. It has one in each instance of its subgraph."""
    found: dict[int, list[str]] = {}
    for at in chosen:
        found.setdefault(id(nodes[at].saved), []).append(at)
    return list(found.values())


class ToParallel:
    def __init__(self, opened: Opened, host: Host, result: Conversion) -> None:
        self._opened, self._host, self._result = opened, host, result
        self._nodes, self._prompt = opened.read(), opened.prompt or host.prompt
        self._has_apply = any(node.kind == APPLY for node in self._nodes.values())
        # The outputs that this conversion has put Apply Parallel DiT after.
        self._applied: set[tuple[int, int]] = set()

    def run(self, config: str | None) -> None:
        nodes, models = self._nodes, self._result.models
        wrapped = own_models(nodes)
        for ids in instances_of(nodes, model_sources(nodes)):
            self._convert_source(ids)
        for at in wrapped:
            reason = f"{nodes[at].kind} makes a model that only its own pack can run, and not a MODEL."
            if template := template_for(nodes[at].kind, self._file(at)):
                reason += f" ComfyUI's own template {template} does the same job, and can be made parallel."
            self._keep([at], reason)
        is_any_parallel = any(each.parallel for each in models)
        for at, *_ in instances_of(nodes, [at for at, node in nodes.items() if node.kind in HELPERS]):
            if is_any_parallel:
                self._swap(at)
            else:
                self._result.kept.append(self._remark(at, "No model of this workflow runs on the workers."))
        if config is not None or any(node.kind == CONFIG for node in nodes.values()):
            self._connect(config)

    def _convert_source(self, ids: list[str]) -> None:
        nodes, at, node = self._nodes, ids[0], self._nodes[ids[0]]
        try:
            forecasts = {each: self._forecast(each) for each in ids}
        except InputError as error:
            return self._keep(ids, str(error))
        linked = {slot: each for each in ids for slot in nodes[each].model_slots if slot in nodes[each].consumers}
        kind = node.kind
        if kind in STOCK or (self._has_apply and all(self._reaches_apply(each) for each in ids)):
            pass
        elif all(each.reason == forecast.DETECTOR for each in forecasts.values()):
            return self._keep(ids, forecast.DETECTOR)
        elif kind in PARALLEL:
            kind = self._swap(at)
        elif not linked:
            return self._keep(ids, _NOT_LINKED) if node.consumers else None
        elif values := replacement(nodes, at, forecasts[at]):
            kind = LOADER
            self._result.changed.append(
                self._remark(at, f"It was {self._host.title(replace(node, title=None))}.", kind)
            )
            self._opened.replace_loader(node, *values)
        else:
            for slot, each in linked.items():
                self._apply_after(each, slot)
        # A checkpoint may be loaded only for its VAE or its text encoder.
        if linked or not node.consumers:
            for each, found in forecasts.items():
                self._report(each, found.reason, kind)
        return None

    def _forecast(self, at: str) -> Forecast:
        kind, name = self._nodes[at].kind, self._file(at)
        if found := forecast.of_loader(kind):
            return found
        if not name:
            return Forecast()
        if not forecast.is_detector(name):
            try:
                found = self._host.inspect(kind, name)
            except InputError:
                # Another pack's loader may well read what ours cannot.
                if is_loader(self._nodes[at]):
                    raise
        return found or forecast.by_name(self._nodes, at, name)

    def _reaches_apply(self, at: str) -> bool:
        return any(self._nodes[each].kind == APPLY for each in downstream(self._nodes, at))

    def _swap(self, at: str) -> str:
        node = self._nodes[at]
        self._result.changed.append(self._remark(at, kind=PARALLEL[node.kind]))
        self._opened.to_parallel(node, PARALLEL[node.kind])
        return PARALLEL[node.kind]

    def _apply_after(self, source: str, slot: int) -> None:
        at, slot = apply_point(self._nodes, source, slot)
        node = self._nodes[at]
        if (id(node.saved), slot) not in self._applied:
            self._applied.add((id(node.saved), slot))
            added = self._opened.insert_apply(at, node, slot)
            text = f"Added after {self._host.title(node)} #{at}."
            self._result.changed.append(Remark(added, TITLES[APPLY], self._file(source), text))

    def _connect(self, chosen: str | None) -> None:
        """Give a config to each of our nodes that has none: the chosen one, its graph's only one, or the only one."""
        nodes, result = self._opened.read(), self._result
        configs = {at: node for at, node in nodes.items() if node.kind == CONFIG}
        if chosen is not None and chosen not in configs:
            raise InputError(
                f"Node {chosen!r:.40} is not a config node. Choose one of: {', '.join(configs) or 'none'}."
            )
        configs = {at: node for at, node in configs.items() if node.is_active or at == chosen}
        noted = {id(nodes[each.node].saved) for each in result.changed}
        for at, node in nodes.items():
            if node.kind not in (*STOCK, APPLY) or "config" in node.inputs or not configs:
                continue
            own = [each for each in configs if each.rpartition(":")[0] == at.rpartition(":")[0]]
            found = own if len(own) == 1 else [chosen] if chosen else list(configs)
            if len(found) > 1:
                result.configs = [Choice(each, self._host.title(config)) for each, config in configs.items()]
                continue
            self._opened.connect(found[0], configs[found[0]], node)
            if id(node.saved) not in noted:
                noted.add(id(node.saved))
                text = f"Connected to {self._host.title(configs[found[0]])} #{found[0]}."
                file = file_of(node, self._prompt.get(at, {}).get("inputs", {})) or ""
                result.changed.append(Remark(at, self._host.title(node), file, text))

    def _file(self, at: str) -> str:
        return file_of(self._nodes[at], self._prompt.get(at, {}).get("inputs", {})) or ""

    def _remark(self, at: str, text: str = "", kind: str | None = None) -> Remark:
        return Remark(at, self._host.title(self._nodes[at], kind), self._file(at), text)

    def _keep(self, ids: list[str], reason: str) -> None:
        self._result.kept.append(self._remark(ids[0], reason))
        for at in ids:
            self._report(at, reason)

    def _report(self, at: str, reason: str | None, kind: str | None = None) -> None:
        node = self._nodes[at]
        title = self._host.title(node, kind)
        note = _PLACEMENT_REPLACED if reason is None and re.search("DisTorch|MultiGPU", node.kind) else ""
        self._result.models.append(ModelReport(at, title, reason is None, reason, self._file(at), node.is_active, note))
