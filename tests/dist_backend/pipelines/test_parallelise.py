"""`parallelise`, on a pipeline that a program has loaded."""

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

from comfyui_parallel_dit import FastAttention, ParallelConfig, parallelise
from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.dist_backend.pipelines.loading import without_matrices
from comfyui_parallel_dit.dist_backend.pipelines.recipe import recipe_of
from comfyui_parallel_dit.dist_backend.planning.config import cache_folder
from support import pipelines
from support.cases import TOLERANCE, distance

CONFIG = ParallelConfig("cpu", ulysses_degree=2)


@pytest.mark.parametrize("name", ["pixart", "flux", "wan", "qwen"])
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


def hook_the_output(pipeline):
    pipeline.transformer.proj_out.register_forward_hook(lambda module, inputs, output: output * 2)


# Each with what the warning says, if the workers cannot follow it.
CHANGES = {
    "processor": (lambda pipeline: pipeline.transformer.set_attn_processor(Damped()), "another attention processor"),
    "forward": (halve_the_output, "another forward at proj_out"),
    "hook": (hook_the_output, "a hook on proj_out"),
    "eps": (lambda pipeline: setattr(pipeline.transformer.norm_out.norm, "eps", 9.0), None),
    "padding_mode": (lambda pipeline: setattr(pipeline.vae.decoder.conv_in, "padding_mode", "circular"), None),
}


@pytest.mark.parametrize(("change", "warning"), CHANGES.values(), ids=CHANGES)
def test_a_model_that_a_program_has_changed_gives_plain_diffusers_result(pool, folder, caplog, change, warning):
    before = pipelines.call(pipeline := pipelines.load(folder("flux")), "flux")
    change(pipeline)
    stock = pipelines.call(pipeline, "flux")
    with parallelise(pipeline, CONFIG) as parallel:
        assert distance(pipelines.call(parallel, "flux"), stock) < TOLERANCE < distance(stock, before) / 10
    assert (warning or "") in caplog.text and caplog.text.count("It runs as plain diffusers") == bool(warning)


def test_a_call_that_is_not_plain_data_runs_here_with_the_weights_read_again(pool, folder, caplog):
    options = {"joint_attention_kwargs": {"unread": object()}, "output_type": "latent"}
    stock = pipelines.call(pipeline := pipelines.load(folder("flux")), "flux", **options)
    with parallelise(pipeline, CONFIG) as parallel:
        assert distance([pipelines.call(parallel, "flux", **options) for _ in range(2)], [stock] * 2) == 0
    assert caplog.text.count("a Python object of the type object, which is not plain data") == 1


def test_a_pipeline_may_call_one_layer_itself(pool, folder):
    layer, text = (pipeline := pipelines.load(folder("flux"))).transformer.context_embedder, torch.ones(pipelines.WIDTH)
    stock = layer(text)
    with parallelise(pipeline, CONFIG):
        assert layer.weight.is_meta and distance(pipeline.transformer.context_embedder(text), stock) < TOLERANCE


class Guided(diffusers.WanPipeline):
    def __call__(self, read_early, steps=3):
        """Its first result is sliced, and perhaps read, before the second call."""
        x, results = torch.arange(16 * 2 * 6 * 10.0).sin().view(1, 16, 2, 6, 10), []
        for step in range(steps):
            timestep = torch.tensor([900.0 - 300 * step])
            first = self.transformer(x, timestep, torch.ones(1, 5, pipelines.WIDTH)).sample[:, :8]
            results += [first.clone()] if read_early else []
            x *= 0.9
            second = self.transformer(x, timestep, -torch.ones(1, 5, pipelines.WIDTH), return_dict=False)[0]
            x = x + second + torch.cat([first, first], 1) / 2
        return [x, *results]


@pytest.mark.parametrize(("read_early", "jobs"), [(False, [1, 1, 2, 2]), (True, [1] * 6)])
def test_a_steps_two_calls_run_side_by_side_unless_the_first_is_read(pool, folder, read_early, jobs):
    pipeline = Guided(**pipelines.load(folder("wan")).components)
    with torch.no_grad():
        stock = pipeline(read_early)
    with parallelise(pipeline, ParallelConfig("cpu", ulysses_degree=1, use_cfg_parallel=True)) as parallel:
        assert distance(parallel(read_early=read_early), stock) < TOLERANCE
    assert list(map(len, pool.requests)) == jobs


@pytest.mark.parametrize("name", ["pixart", "wan", "z_image"])
def test_generates_models_have_the_dtypes_and_the_buffers_of_from_pretrained(folder, name):
    kind, path = type(pipelines.load(folder(name)).transformer), folder(name) / "transformer"
    ours, stock = without_matrices(kind, path, torch.bfloat16), kind.from_pretrained(path, dtype=torch.bfloat16)
    assert recipe_of(ours)["dtypes"] == recipe_of(stock)["dtypes"]
    assert all(map(torch.equal, ours.buffers(), stock.buffers()))


def test_what_cannot_work_is_refused_by_name(pool, folder):
    with pytest.raises(InputError, match="DDPMPipeline has no transformer"):
        parallelise(diffusers.DDPMPipeline(torch.nn.Identity(), diffusers.DDPMScheduler()), CONFIG)
    with parallelise(pipelines.load(folder("flux")), CONFIG) as parallel:
        parallel.calibrate(FastAttention(n_calib=1), ["a"], **pipelines.CALLS["flux"])
        with pytest.raises(InputError, match="calibrated for another size"):
            pipelines.call(parallel, "flux", width=32)
