"""Telling apart the two formats that a workflow is saved in: the editor's and the API's."""

from collections.abc import Mapping, Sequence

from ...dist_backend.errors import InputError
from .api_format import ApiWorkflow
from .editor_format import EditorWorkflow
from .graph import Saved

Opened = EditorWorkflow | ApiWorkflow


class NotAWorkflowError(InputError):
    """The file is sound, and is something else."""


def open_workflow(workflow: Saved, outputs: Mapping[str, Sequence[str]]) -> Opened:
    fields = workflow if isinstance(workflow, dict) else {}
    if isinstance(fields.get("nodes"), list):
        return EditorWorkflow(workflow)
    if fields and all(isinstance(each, dict) and "class_type" in each for each in fields.values()):
        return ApiWorkflow(workflow, outputs)
    raise NotAWorkflowError("This is not a workflow in the editor's format or the API's. Save or export it again.")
