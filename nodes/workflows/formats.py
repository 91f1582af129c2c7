"""Telling apart the two formats that a workflow is saved in: the editor's and the API's."""

from collections.abc import Mapping, Sequence

from ...dist_backend.errors import InputError
from .api_format import ApiWorkflow
from .editor_format import EditorWorkflow
from .graph import Saved

Opened = EditorWorkflow | ApiWorkflow


class NotAWorkflowError(InputError):
    def __init__(self) -> None:
        super().__init__("This is not a workflow in the editor's format or the API's. Save or export it again.")


def open_workflow(workflow: Saved, outputs: Mapping[str, Sequence[str]]) -> Opened:
    if not isinstance(workflow, dict):
        raise NotAWorkflowError()
    if isinstance(workflow.get("nodes"), list):
        return EditorWorkflow(workflow)
    if workflow and all(isinstance(each, dict) and "class_type" in each for each in workflow.values()):
        return ApiWorkflow(workflow, outputs)
    raise NotAWorkflowError()
