"""`parallel-dit generate` against plain diffusers, and what each of its flags does."""

import json
import shutil

import av
import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.pipelines.fp8 import to_fp8
from comfyui_parallel_dit.dist_backend.planning.config import CACHE_VARIABLE
from support import pipelines
from support.cases import TOLERANCE, distance
from support.pipelines import plain

pytestmark = pytest.mark.slow

TWO = {"ulysses_degree": 2}
LATENT = {"output_type": "latent"}
LONG = LATENT | {"num_inference_steps": 6}


@pytest.mark.parametrize("name", pipelines.CALLS)
def test_the_result_is_plain_diffusers(generate, folder, pool, tmp_path, caplog, name):
    image = {"image": pipelines.picture(tmp_path / "in.png")} if name in ("wan_i2v", "wan_5b") else {}
    run = generate(name, **TWO, **image, use_parallel_vae=True)
    assert distance(run.result, plain(name, folder(name), **image)) < TOLERANCE
    assert all(worker["sent_bytes"] for worker in (*run.workers, *run.after["workers"])), "the model, and the VAE"
    assert "plain diffusers" not in caplog.text and pool.traces[False][0].is_split
    assert not [each.reasons for each in pool.traces[False] if each.gathers_in_a_block]
    assert pool.traces[False][-1].replayed_blocks == pool.traces[False][-1].shape.blocks


@pytest.mark.parametrize("name", ["small_pixart", "gated_pixart", "small_flux", "small_wan"])
def test_any_config_runs_on_the_workers(pool, folder, tmp_path, caplog, name):
    like, sizes = name.partition("_")[2], {"height": 16, "width": 32}
    flags = pipelines.flags(like, model=folder(name), devices="cpu", output=tmp_path, output_type="pt", **sizes)
    assert main(["generate", *flags]) == 0
    assert distance(pipelines.results(tmp_path), plain(like, folder(name), **sizes)) < TOLERANCE
    assert "plain diffusers" not in caplog.text and all(pool.traces.values())


@pytest.mark.parametrize(("name", "kind"), [("flux", "images"), ("wan", "videos")])
def test_each_seed_gives_the_results_that_it_would_alone(generate, folder, name, kind):
    run = generate(name, **TWO, **LATENT, seed=[3, 7], num_images_per_prompt=2)
    expected = [plain(name, folder(name), seed=seed, **LATENT, **{f"num_{kind}_per_prompt": 2}) for seed in (3, 7)]
    assert distance(run.result, torch.cat(expected)) < TOLERANCE
    assert 2 * len(list(run.output.glob("*-seed7-*"))) == len(run.result)


def test_each_of_wans_transformers_gets_its_own_loras(generate, folder, tmp_path):
    pipeline, files = pipelines.load(folder("wan22")), [tmp_path / f"{name}.safetensors" for name in "abc"]
    unchanged = pipelines.call(pipeline, "wan22", output_type="latent")
    models, scales = (pipeline.transformer, pipeline.transformer, pipeline.transformer_2), [0.5, -1.0, 2.0]
    for file, model, scale in zip(files, models, scales, strict=True):
        weight, layer = model.blocks[1].attn1.to_v.weight, "diffusion_model.blocks.1.self_attn.v"
        weight.data += scale * pipelines.write_lora(file, weight, f"{layer}.lora_A.weight", f"{layer}.lora_B.weight")
    run = generate("wan22", lora=files[:2], low_noise_lora=files[2], lora_scale=scales, **TWO, **LATENT)
    expected = pipelines.call(pipeline, "wan22", output_type="latent")
    assert distance(run.result, expected) < TOLERANCE < distance(expected, unchanged) / 10


def test_the_last_frame_reaches_the_pipeline(generate, folder, tmp_path):
    pipeline = pipelines.BUILDERS["wan_i2v"]()
    # As in Wan 2.2, whose transformer sees the frames only as latents.
    parts = {"transformer": pipelines.wan_transformer(in_channels=36), "image_encoder": None, "image_processor": None}
    type(pipeline)(**pipeline.components | parts).save_pretrained(model := tmp_path / "model")
    first, last = pipelines.picture(tmp_path / "first.png"), tmp_path / "last.png"
    Image.open(first).rotate(180).save(last)
    run = generate("wan_i2v", model=model, image=first, last_image=last, **TWO, **LATENT)
    expected = plain("wan_i2v", model, image=first, last_image=Image.open(last), output_type="latent")
    assert distance(run.result, expected) < TOLERANCE


def test_a_spare_tensor_in_a_folder_earns_a_warning(generate, folder, tmp_path, caplog):
    own = shutil.copytree(folder("flux"), tmp_path / "flux")
    for part, name in (("transformer", "transformer_blocks.0.attn.to_q.lora.weight"), ("vae", "decoder.spare")):
        path = own / part / "diffusion_pytorch_model.safetensors"
        save_file({key: each.clone() for key, each in load_file(path).items()} | {name: torch.ones(2, 2)}, path)
    assert distance(generate("flux", model=own).result, plain("flux", folder("flux"))) < TOLERANCE
    assert caplog.text.count("has tensors that its model does not use") == 2


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("flags", "where", "degree"),
    [
        ({"ring_degree": 2}, "split", "ring"),
        ({"use_cfg_parallel": True}, "split", "rows teams"),
        ({"data_parallel_degree": 2}, "split", "rows teams"),
        ({"tensor_parallel_degree": 2, "split_scheme": "row"}, "plan", "tensor"),
        ({"pipefusion_parallel_degree": 2, "warmup_steps": 3}, "plan", "stages"),
        ({"fsdp_degree": 2}, "plan", "fsdp"),
    ],
)
@pytest.mark.parametrize("name", ["pixart", "flux", "wan", "qwen", "z_image", "sd3", "hunyuan", "cogvideox"])
def test_each_degree_splits_the_work_and_keeps_the_result(generate, folder, caplog, name, flags, where, degree):
    run = generate(name, **flags, **LATENT)
    assert max(map(getattr(run, where).get, degree.split())) == 2 and "plain diffusers" not in caplog.text
    assert distance(run.result, plain(name, folder(name), **LATENT)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("wan", {"height": 32}),
        ("wan", {"width": 32}),
        ("wan", {"num_frames": 9}),
        ("wan", {"prompt": ["one", "another"]}),
        ("wan", {"negative_prompt": ["grey", "grey"]}),
        ("wan", {"guidance_scale": 1.0}),
        ("flux", {"num_inference_steps": 2}),
        ("flux", {"guidance_scale": 4.0}),
        ("flux", {"negative_prompt": ["grey", "grey"], "true_cfg_scale": 2.0}),
        ("flux", {"seed": 7}),
        ("pixart", {"max_sequence_length": 5}),
        ("sigma", {"use_resolution_binning": True}),
    ],
    ids=str,
)
def test_an_input_does_what_it_does_in_diffusers(generate, folder, name, change):
    ours, usual = generate(name, **TWO, **LATENT, **change).result, plain(name, folder(name), **LATENT)
    assert distance(ours, plain(name, folder(name), **LATENT, **change)) < TOLERANCE
    assert ours.shape != usual.shape or distance(ours, usual) > 10 * TOLERANCE


def test_an_image_makes_flux_start_from_it(generate, folder, tmp_path):
    image = pipelines.picture(tmp_path / "in.png")
    stock = pipelines.call(
        pipelines.load(folder("flux"), diffusers.FluxImg2ImgPipeline), "flux", image=image, strength=0.7
    )
    assert distance(generate("flux", img_file_path=image, strength=0.7).result, stock) < TOLERANCE


def test_pil_is_a_png_or_an_mp4_and_never_replaces_a_file(generate, folder):
    first = generate("pixart", output_type="pil").output
    before = {path: path.read_bytes() for path in first.iterdir()}
    generate("pixart", output_type="pil", output=first, prompt=["x", "y"])
    assert len(list(first.iterdir())) == 4 and all(path.read_bytes() == data for path, data in before.items())
    for path, stock in zip(sorted(before), plain("pixart", folder("pixart"), output_type="pil"), strict=True):
        assert np.abs(np.array(Image.open(path), int) - np.array(stock)).max() <= 1

    with av.open(generate("wan", output_type="pil", fps=8).output / "wan-seed42-0001.mp4") as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()]) / 255
        assert video.streams.video[0].average_rate == 8
    stock = plain("wan", folder("wan"), output_type="np")[0]
    assert np.corrcoef(frames.mean(-1).flatten(), stock.mean(-1).flatten())[0, 1] > 0.8


def test_dtype_is_what_the_workers_compute_in(generate, folder):
    run = generate("pixart", dtype="bfloat16", **LATENT)
    assert run.models[-1]["dtype"] == "bfloat16"
    assert TOLERANCE < distance(run.result, plain("pixart", folder("pixart"), **LATENT)) < 0.1


def test_pipefusions_flags_set_its_patches_stages_and_exact_steps(generate, folder):
    exact, stages = plain("wan", folder("wan"), **LONG), {"pipefusion_parallel_degree": 2} | LONG
    runs = [
        generate("wan", **stages, **more)
        for more in (
            {"warmup_steps": 0},
            {"warmup_steps": 4},
            {"num_pipeline_patch": 5, "attn_layer_num_for_pp": [1, 1]},
        )
    ]
    assert distance(runs[0].result, exact) > distance(runs[1].result, exact) > TOLERANCE
    assert distance(runs[2].result, runs[0].result) > TOLERANCE and runs[2].plan["stage_blocks"] == (1, 1)


def test_without_the_parallel_vae_one_worker_decodes(generate, folder):
    run = generate("pixart", **TWO)
    assert not any(worker["sent_bytes"] for worker in run.after["workers"])
    assert distance(run.result, plain("pixart", folder("pixart"))) < TOLERANCE


@pytest.mark.parametrize(("name", "size"), [("flux", {}), ("wan", {"width": 272, "height": 16})])
def test_tiling_and_slicing_are_diffusers_own(generate, folder, pool, caplog, name, size):
    stock = pipelines.load(folder(name))
    stock.vae.enable_tiling()
    run = generate(name, **size, enable_tiling=True, enable_slicing=True, use_parallel_vae=True)
    assert pool.traces[True] and "plain diffusers" not in caplog.text
    assert distance(run.result, pipelines.call(stock, name, **size)) < TOLERANCE
    assert distance(run.result, plain(name, folder(name), **size)) > 10 * TOLERANCE


def test_offload_takes_the_weights_off_after_the_run_or_keeps_them_off(generate, folder):
    model, blocks = (
        generate("pixart", **LATENT, **{f"enable_{each}_cpu_offload": True}) for each in ("model", "sequential")
    )
    assert model.models[-1]["weight_bytes"] > model.after["models"][-1]["weight_bytes"] == 0
    assert blocks.models[-1]["offloaded"] == 1
    assert distance([model.result, blocks.result], [plain("pixart", folder("pixart"), **LATENT)] * 2) < TOLERANCE


def test_the_profiler_writes_a_trace_beside_the_result(generate):
    (trace,) = generate("pixart", **TWO, **LATENT, use_profiler=True).output.glob("*.json")
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {0, 1}


def test_cuda_graphs_are_asked_of_the_workers_which_say_that_they_have_no_gpu(generate, caplog):
    assert generate("pixart", **LATENT, use_cuda_graph=True).plan["compile"] == "cudagraphs"
    assert "CUDA graphs cannot be used" in caplog.text


@pytest.mark.rotating("Inductor")
@pytest.mark.parametrize("flag", ["use_torch_compile", "use_onediff"])
def test_compiling_keeps_the_result(generate, folder, caplog, capsys, flag):
    run = generate("pixart", **TWO, **LATENT, **{flag: True})
    assert all(worker["compiled_graphs"] for worker in run.workers)
    assert flag == "use_onediff" or "Compiling the model's blocks" in capsys.readouterr().err
    assert ("OneDiff cannot run" in caplog.text) == (flag == "use_onediff")
    assert distance(run.result, plain("pixart", folder("pixart"), **LATENT)) < TOLERANCE


def test_the_first_block_cache_is_given_to_the_middle_steps(generate, pool):
    generate("wan", **LATENT, num_inference_steps=10, use_fbcache=True)
    thresholds = {job.step: job.approximations.first_block for jobs in pool.requests for job in jobs}
    assert [thresholds[step] > 0 for step in range(10)] == [False] * 2 + [True] * 7 + [False]


@pytest.mark.parametrize("name", ["pixart", "wan22"])
def test_fast_attentions_flags_choose_its_calibration_and_its_loss(generate, folder, tmp_path, monkeypatch, name):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    exact, fast = (
        plain(name, folder(name), **LONG),
        TWO | LONG | {"use_fast_attn": True, "n_calib": 1, "window_size": 4},
    )

    def saved():
        return [
            json.loads(path.read_text())
            for path in sorted(tmp_path.glob("calibrations/*"), key=lambda each: each.stat().st_mtime)
        ]

    assert distance(generate(name, **fast, threshold=0).result, exact) < TOLERANCE
    (first,) = saved()
    (coco := tmp_path / "coco.json").write_text(json.dumps({"annotations": [{"caption": "zebras at noon"}]}))
    assert distance(generate(name, **fast, threshold=3, coco_path=coco, use_cache=True).result, exact) > 10 * TOLERANCE
    assert saved() == [first]
    for change in ({"coco_path": coco}, {"n_calib": 2}, {"window_size": 2}):
        generate(name, **fast | change)
        assert saved()[-1]["errors"] != first["errors"], change


def test_a_real_t5_in_fp8_takes_a_quarter_of_the_bytes_and_stays_close(generate, tmp_path):
    try:
        text = [
            kind.from_pretrained("google/flan-t5-small")
            for kind in (transformers.AutoTokenizer, transformers.T5EncoderModel)
        ]
    except OSError:
        pytest.skip("the hub does not give google/flan-t5-small")
    model = pipelines.write("pixart", tmp_path / "with t5", text=text)
    ours = generate("pixart", model=model, **LATENT, use_fp8_t5_encoder=True).result
    assert TOLERANCE < distance(ours, plain("pixart", model, **LATENT)) < 0.05
    tokenizer, encoder = text
    words = tokenizer(pipelines.PROMPTS, padding=True, return_tensors="pt")

    def look():
        return encoder(**words)[0], sum(each.nbytes for each in encoder.encoder.block.state_dict().values())

    with torch.no_grad():
        (exact, size), _, (rounded, smaller) = look(), to_fp8(encoder), look()
    assert smaller < 0.26 * size and torch.cosine_similarity(rounded, exact, dim=-1).mean() > 0.99


@pytest.mark.parametrize(
    ("name", "spare", "kind"),
    [
        ("pixart", "caption_projection.y_embedding", "Transformer2DModel"),
        ("wan", "blocks.0.attn2.norm_added_q.weight", "WanTransformer3DModel"),
    ],
)
def test_a_folder_from_an_older_diffusers_is_read_too(generate, folder, tmp_path, name, spare, kind):
    model = shutil.copytree(folder(name), tmp_path / "model")
    (weights,) = model.glob("transformer/*.safetensors")
    save_file({key: each.clone() for key, each in load_file(weights).items()} | {spare: torch.ones(4)}, weights)
    for file, change in (
        ("model_index", {"transformer": ["diffusers", kind]}),
        ("transformer/config", {"_class_name": kind}),
    ):
        path = model / f"{file}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert distance(generate(name, model=model, **LATENT).result, plain(name, model, **LATENT)) < TOLERANCE


def test_a_hub_name_is_looked_for_in_the_download_folder(generate, folder, tmp_path, monkeypatch):
    """It is the default model's."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    kept, commit = tmp_path / "hub" / "models--PixArt-alpha--PixArt-XL-2-1024-MS", "0" * 40
    shutil.copytree(folder("pixart"), kept / "snapshots" / commit)
    (kept / "refs").mkdir()
    (kept / "refs" / "main").write_text(commit)
    run = generate("pixart", model=None, download_dir=tmp_path / "hub", **LATENT)
    assert distance(run.result, plain("pixart", folder("pixart"), **LATENT)) < TOLERANCE


def test_a_models_own_code_runs_only_if_it_is_trusted(generate, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, mark = shutil.copytree(folder("pixart"), tmp_path / "model"), tmp_path / "ran"
    code = f"import diffusers\nopen({str(mark)!r}, 'w')\nclass Own(diffusers.DPMSolverMultistepScheduler): pass\n"
    (model / "scheduler" / "own.py").write_text(code)
    index = json.loads((model / "model_index.json").read_text()) | {"scheduler": ["own", "Own"]}
    (model / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(AssertionError):
        generate("pixart", model=model)
    assert "add --trust_remote_code" in capsys.readouterr().err and not mark.exists()
    generate("pixart", model=model, **LATENT, trust_remote_code=True)
    assert mark.exists()
