"""`parallelise`, on a pipeline that a program has loaded."""

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

from comfyui_parallel_dit import FastAttention, ParallelConfig, parallelise
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.planning.config import cache_folder
from support import pipelines
from support.cases import TOLERANCE, distance

CONFIG = ParallelConfig("cpu", ulysses_degree=2)


@pytest.mark.parametrize("name", ["pixart", "flux", "wan"])
def test_it_gives_the_same_result_twice_and_holds_none_of_the_weights(pool, folder, name):
    pipeline = pipelines.load(folder(name))
    stock = pipelines.call(pipeline, name)
    with parallelise(pipeline, CONFIG) as parallel:
        assert not list(cache_folder().glob("changed-weights-*"))
        assert distance([pipelines.call(parallel, name) for _ in range(2)], [stock] * 2) < TOLERANCE
    assert sum(each.numel() for part in (pipeline.transformer, pipeline.vae) for each in part.parameters()) == 0
    with pytest.raises(InputError, match="Call the object that parallelise returned"):
        pipelines.call(pipeline, name)


def test_kontext_reads_its_reference(pool, folder, tmp_path):
    pipeline = pipelines.load(folder("flux"), diffusers.FluxKontextPipeline)
    changes = {"image": pipelines.picture(tmp_path / "in.png"), "max_area": 48 * 80, "_auto_resize": False}
    stock = pipelines.call(pipeline, "flux", **changes)
    with parallelise(pipeline, CONFIG) as parallel:
        assert distance(pipelines.call(parallel, "flux", **changes), stock) < TOLERANCE


def test_weights_that_were_changed_in_memory_are_the_ones_used(pool, folder):
    pipeline = pipelines.load(folder("pixart"))
    before = pipelines.call(pipeline, "pixart")
    with torch.no_grad():
        pipeline.transformer.transformer_blocks[1].attn1.to_v.weight.neg_()
    stock = pipelines.call(pipeline, "pixart")
    with parallelise(pipeline, CONFIG) as parallel:
        assert distance(pipelines.call(parallel, "pixart"), stock) < TOLERANCE < distance(stock, before)
    assert not list(cache_folder().glob("changed-weights-*"))


class Damped(FluxAttnProcessor):
    def __call__(self, *args, **kwargs):
        out = super().__call__(*args, **kwargs)
        return tuple(each / 2 for each in out) if isinstance(out, tuple) else out / 2


def halve_the_output(pipeline):
    stock = pipeline.transformer.proj_out.forward
    pipeline.transformer.proj_out.forward = lambda x: stock(x) / 2


CHANGES = {
    "another attention processor": lambda pipeline: pipeline.transformer.set_attn_processor(Damped()),
    "another forward at proj_out": halve_the_output,
    "another eps": lambda pipeline: setattr(pipeline.transformer.norm_out.norm, "eps", 9.0),
    "another padding_mode": lambda pipeline: setattr(pipeline.vae.decoder.conv_in, "padding_mode", "circular"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_a_program_has_changed_gives_plain_diffusers_result(pool, folder, caplog, change):
    before = pipelines.call(pipeline := pipelines.load(folder("flux")), "flux")
    CHANGES[change](pipeline)
    stock = pipelines.call(pipeline, "flux")
    with parallelise(pipeline, CONFIG) as parallel:
        assert distance(pipelines.call(parallel, "flux"), stock) < TOLERANCE < distance(stock, before) / 10
    assert change in caplog.text and caplog.text.count("It runs as plain diffusers") == 1


def test_what_the_workers_would_leave_out_is_refused_by_name(pool, folder):
    class Own(diffusers.FluxPipeline):
        def __call__(self):
            pass

    pipeline = pipelines.load(folder("flux"))
    with pytest.raises(InputError, match=r"does not support the pipeline .*Own"):
        parallelise(Own(**pipeline.components), CONFIG)
    hook = pipeline.transformer.proj_out.register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.raises(InputError, match="has a hook on proj_out"):
        parallelise(pipeline, CONFIG)
    hook.remove()
    with parallelise(pipeline, CONFIG) as parallel:
        with pytest.raises(InputError, match="joint_attention_kwargs"):
            pipelines.call(parallel, "flux", joint_attention_kwargs={"scale": 0.5})
        parallel.calibrate(FastAttention(n_calib=1), ["a"], **pipelines.CALLS["flux"])
        with pytest.raises(InputError, match="calibrated for another size"):
            pipelines.call(parallel, "flux", width=32)
