"""What `parallel-dit plan` makes of a header."""

import pytest

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.cost import ComputeRates, Rates, Split, seconds
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.weights import estimate
from comfyui_parallel_dit.dist_backend.weights.files import read_header
from support.models import header_of


@pytest.mark.parametrize(
    ("name", "blocks", "width", "heads", "is_joint", "tokens"),
    [
        ("wan_t2v", 2, 256, 2, False, 21 * 30 * 52),
        ("wan22_5b", 2, 256, 2, False, 21 * 15 * 26),
        ("flux_dev", 4, 256, 2, True, 21 * 30 * 52),
        ("sd35", 3, 192, 3, True, 21 * 30 * 52),
        ("minimax_pruned", 2, 96, 3, True, 25 * 15 * 26),
    ],
)
def test_the_shape_and_the_tokens(model_file, name, blocks, width, heads, is_joint, tokens):
    header = read_header(str(model_file(name)))
    shape = estimate.shape_of(header, 2)
    assert (shape.width, shape.terms[0].heads, "text" in shape.split) == (width, heads, is_joint)
    assert shape.blocks in (blocks, blocks + (name == "minimax_pruned"))
    assert estimate.work_of(header, 1, 832, 480, 81).lengths["image"] == tokens


@pytest.mark.parametrize("name", ["wan", "flux"])
def test_its_arithmetic_is_near_that_of_a_real_call(pool, tiny, name):
    model, plan, only_products = tiny(name), Plan(("cpu",) * 2, 2), ComputeRates(1, 0, 0, 0)
    model.run(pool, plan, drift=[0])
    trace, header = model.on(pool).client.trace, read_header(str(model.folder))
    image, text = {"wan": (105, 5), "flux": (77, 17)}[name]
    work, rates = estimate.work_of(header, 2, 16, 16 * image, 1, text), Rates(only_products, only_products, 1, 0)
    traced, estimated = (
        seconds(plan.undivided(), Split(), *each, rates)
        for each in ((trace.work, trace.shape), (work, estimate.shape_of(header, 4)))
    )
    assert estimated == pytest.approx(traced, rel=0.1)


@pytest.mark.parametrize("shapes", [{"a.weight": (4, 4)}, {f"input_blocks.1.{each}.weight": (4, 4) for each in "qk"}])
def test_a_file_with_no_transformer_is_refused(shapes):
    with pytest.raises(InputError, match=r"model\.safetensors has no list of transformer blocks"):
        estimate.shape_of(header_of(shapes), 2)
