"""Every transformer class that ComfyUI supports, each built tiny."""

import pytest

from support.architectures import ARCHITECTURES

pytestmark = pytest.mark.comfyui


def test_every_transformer_class_has_a_tiny_architecture(server):
    transformers = {name for name, sort in server.ask("TestSupportedModels").items() if sort == "transformer"}
    ours = {name for name, architecture in ARCHITECTURES.items() if architecture.kind != "unet"}
    assert transformers and transformers - ours == set()
