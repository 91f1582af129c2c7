"""The routes that the editor uses, given what it would never send too."""

import http.client

import pytest

from support.comfy import PromptError
from support.workflow import Workflow

pytestmark = pytest.mark.comfyui


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("plan", [], "not a JSON object"),
        ("convert", {"to": "sideways"}, "Set it to parallel or stock"),
        ("convert", {"to": "parallel"}, "not a workflow"),
        ("convert", {"to": "stock", "workflow": {"nodes": [3]}}, "not a workflow"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, route, body, message):
    with pytest.raises(PromptError, match=message):
        server.request(f"/parallel_dit/{route}", body)


def test_an_unknown_charset_is_refused_with_its_cause(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/parallel_dit/plan", b"{}", {"Content-Type": "application/json; charset=utf-9"})
    with connection.getresponse() as response:
        assert (response.status, b"charset" in response.read()) == (400, True)
    connection.close()


@pytest.mark.parametrize("inputs", [{"ring_degree": 0}, {"devices": [9]}, {"watchdog_seconds": None}, {"fast": 1}])
def test_a_config_that_cannot_be_used_gets_its_problem(server, inputs):
    assert server.request("/parallel_dit/plan", inputs)["problem"]


def test_a_file_is_judged_by_its_header_and_not_by_its_name(server):
    (server.models / "mine.sft").hardlink_to(server.models / server.model_file("wan_t2v"))
    (server.models / "flux1-fake.safetensors").write_text("<html>")
    files = enumerate(("mine.sft", "flux1-fake.safetensors"))
    workflow = {"nodes": [{"id": at, "type": "UNETLoader", "widgets_values": [file]} for at, file in files]}
    result = server.request("/parallel_dit/convert", {"to": "parallel", "workflow": workflow})
    assert [node["type"] for node in result["workflow"]["nodes"]] == ["ParallelDiTLoader", "UNETLoader"]
    assert "is truncated" in result["kept"][0]["text"]


def test_the_doctor_does_not_disturb_a_run(server):
    flow = Workflow(server, "flux_dev", {"ulysses_degree": 2}).sample(steps=30).queue()
    with pytest.raises(PromptError, match="when the queue is empty"):
        server.request("/parallel_dit/doctor", {})
    assert flow.result()
