"""Making a saved workflow's models parallel, and stock again."""

import itertools
import json
import sys

import pytest

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.nodes.workflows.alternatives import TEMPLATES
from comfyui_parallel_dit.nodes.workflows.convert import PARALLEL, STOCK, Host, parallelise, restore
from comfyui_parallel_dit.nodes.workflows.forecast import Forecast
from comfyui_parallel_dit.nodes.workflows.formats import open_workflow
from comfyui_parallel_dit.nodes.workflows.graph import downstream, flatten
from comfyui_parallel_dit.nodes.workflows.kinds import HELPERS
from support.comfy import REPOSITORY
from support.graphs import CONFIG, FLUX, Graph, chain
from support.templates import every_template

EXAMPLE = REPOSITORY / "example_workflows" / "Wan 2.2 with two models and LoRAs.json"
APPLY, GGUF = "ParallelDiTApply", "flux1-dev-Q8_0.gguf"
INSTALLED = Host(lambda kind, name: Forecast(is_from_header=True))
KJ = [FLUX, "fp8_e5m2", "default", False, "disabled", False]


def outline(workflow):
    return {at: (STOCK.get(node.kind, node.kind), node.widgets, node.inputs) for at, node in flatten(workflow).items()}


def there_and_back(workflow, host=None, **options):
    """The conversion, which is checked to be complete and to be undone exactly."""
    result = parallelise(workflow, host, **options)
    assert restore(result.workflow, host).workflow == workflow
    assert parallelise(result.workflow, host, **options).changed == []
    return result


def path_to(workflow, at):
    """The kinds of the nodes that a model goes through, up to this one."""
    node = open_workflow(workflow, {}).read()[str(at)]
    before = next((source for kind, (source, _) in node.inputs.values() if kind == "MODEL"), None)
    return [*(path_to(workflow, before) if before else []), node.kind]


def test_every_template_keeps_its_nodes_links_and_values_and_comes_back_the_same():
    for name, template in every_template().items():
        there = parallelise(template)
        nodes = flatten(there.workflow)
        if all(node.kind != APPLY for node in nodes.values()):
            assert outline(there.workflow) == outline(template), name
        assert restore(there.workflow).workflow == template, name
        left = [each.text for each in there.kept if nodes[each.node].kind not in HELPERS]
        assert all("detector" in text or "own pack" in text for text in left), name


@pytest.mark.parametrize("has_model", [False, True])
def test_the_upscaler_goes_to_the_workers_only_with_a_model(has_model):
    graph = Graph()
    upscaler = graph.add("UpscaleModelLoader", "4x.pth", makes="UPSCALE_MODEL")
    graph.add("ImageUpscaleWithModel", makes="IMAGE", upscale_model=upscaler)
    if has_model:
        graph.add("KSampler", model=graph.add("UNETLoader", FLUX), makes="LATENT")
    result = there_and_back(graph.saved)
    assert flatten(result.workflow)["2"].kind == ("ParallelDiTImageUpscale" if has_model else "ImageUpscaleWithModel")
    assert len(result.models) == has_model


@pytest.mark.parametrize("patch", ["RescaleCFG", "TCFG", "FreSca", "Mahiro", "FluxKVCache", "TheirPatch"])
def test_no_node_on_the_models_path_stops_a_conversion(patch):
    result = there_and_back(chain("UNETLoader", patch, "KSampler"))
    assert path_to(result.workflow, 3) == ["ParallelDiTLoader", patch, "KSampler"]
    assert [(each.node, each.title, each.parallel, each.reason) for each in result.models] == [
        ("1", "Load Diffusion Model (Parallel DiT)", True, None)
    ]


@pytest.mark.parametrize(
    ("loader", "file", "reason"),
    [
        ("UNETLoader", "flux1-dev.ckpt", "pickled"),
        ("CheckpointLoaderSimple", "sam3.1_multiplex_fp16.safetensors", "detector"),
        ("NunchakuFluxDiTLoader", "svdq-int4-flux.1-dev.safetensors", "Nunchaku's own engine"),
    ],
)
def test_a_model_that_will_run_as_stock_has_its_reason_and_keeps_its_stock_vae(loader, file, reason):
    graph = Graph()
    graph.add("KSampler", model=graph.add(loader, file, title="Mine"))
    graph.add("VAELoader", "ae.safetensors", makes="VAE")
    result = there_and_back(graph.saved)
    ((title, parallel, text),) = [(each.title, each.parallel, each.reason) for each in result.models]
    assert (title, parallel) == ("Mine", False) and reason in text
    assert "No model of this workflow" in result.kept[-1].text


@pytest.mark.parametrize("to_api", [False, True])
@pytest.mark.parametrize(
    ("loader", "values", "patch", "host", "ours"),
    [
        ("UnetLoaderGGUF", [GGUF], "ModelSamplingFlux", INSTALLED, [GGUF, "default"]),
        ("UnetLoaderGGUF", [GGUF], "ModelSamplingFlux", None, None),
        ("UnetLoaderGGUF", [GGUF], "TheirPatch", INSTALLED, None),
        ("UnetLoaderGGUF", [GGUF], "LoraLoaderModelOnly", INSTALLED, None),
        ("UnetLoaderGGUFAdvanced", [GGUF, "default", "default", False], "CFGNorm", INSTALLED, [GGUF, "default"]),
        ("UnetLoaderGGUFAdvanced", [GGUF, "float32", "default", False], "CFGNorm", INSTALLED, None),
        ("DiffusionModelLoaderKJ", KJ, "TheirPatch", None, [FLUX, "fp8_e5m2"]),
        ("DiffusionModelLoaderKJ", [*KJ[:5], True], "CFGNorm", None, None),
        ("DiffusionModelLoaderKJ", [FLUX, "bf16", *KJ[2:]], "CFGNorm", None, None),
        ("TheirLoader", [FLUX], "CFGNorm", None, None),
    ],
)
def test_another_packs_loader_is_swapped_only_where_ours_does_the_same(loader, values, patch, host, ours, to_api):
    graph = Graph()
    graph.add("KSampler", model=graph.add(patch, model=graph.add(loader, *values)))
    if to_api and patch == "TheirPatch":
        host = Host((host or Host()).inspect, outputs={loader: ["MODEL"]})
    result = there_and_back(graph.as_api() if to_api else graph.saved, host)
    assert path_to(result.workflow, 3) == [*(["ParallelDiTLoader"] if ours else [loader, APPLY]), patch, "KSampler"]
    assert open_workflow(result.workflow, {}).read()["1"].widgets == (ours or values)


def test_an_unconnected_controlnet_changes_nothing():
    graph = Graph()
    graph.add("KSampler", model=graph.add("UnetLoaderGGUF", GGUF))
    control = graph.add("ControlNetApplyAdvanced", makes="CONDITIONING")
    assert path_to(there_and_back(graph.saved, INSTALLED).workflow, 2) == ["ParallelDiTLoader", "KSampler"]
    graph.add("KSampler", positive=control)
    assert APPLY in path_to(there_and_back(graph.saved, INSTALLED).workflow, 2)


def test_a_file_that_was_chosen_since_goes_back_to_a_loader_that_reads_it():
    for file, kind in (("flux1-schnell-Q4_0.gguf", "UnetLoaderGGUF"), (FLUX, "UNETLoader")):
        ours = parallelise(chain("UnetLoaderGGUF", "KSampler", file=GGUF), INSTALLED).workflow
        ours["nodes"][0]["widgets_values"][0] = file
        node = restore(ours).workflow["nodes"][0]
        assert (node["type"], node["widgets_values"][0]) == (kind, file)


def test_set_and_get_nodes_and_reroutes_are_followed_into_subgraphs():
    graph = Graph()
    graph.add("SetNode", "it", value=graph.add("Reroute (rgthree)", any=graph.add("TheirLoader", FLUX)))
    inside = graph.subgraph("inside")
    inside.add("KSampler", model=inside.add("Reroute", any=inside.add("GetNode", "it")))
    instance = graph.add("inside")
    result = there_and_back(graph.saved)
    assert path_to(result.workflow, f"{instance['id']}:6") == ["TheirLoader", APPLY, "KSampler"]
    assert [each.node for each in result.models] == ["1"]


def test_loaders_behind_a_switch_share_one_apply_after_it():
    graph = Graph()
    muted, active = graph.add("TheirLoader", FLUX, mode=2), graph.add("UnetLoaderGGUF", GGUF)
    graph.add("KSampler", model=graph.add("Any Switch (rgthree)", any_01=muted, any_02=active))
    result = there_and_back(graph.saved)
    assert path_to(result.workflow, 4)[1:] == ["Any Switch (rgthree)", APPLY, "KSampler"]
    assert (len(result.changed), [each.active for each in result.models]) == (1, [False, True])


def test_apply_is_muted_with_its_loader_and_lies_in_its_group():
    graph = Graph()
    graph.add("KSampler", model=graph.add("TheirLoader", FLUX, mode=2, pos=[0, 0], size=[300, 100]))
    graph.saved["groups"] = [{"bounding": [-10, -40, 320, 250]}]
    added = there_and_back(graph.saved).workflow["nodes"][-1]
    assert (added["mode"], added["pos"]) == (2, [0, 150])


def test_a_node_that_only_unpacks_or_patches_a_model_is_no_source():
    graph = Graph()
    pipe = graph.add("ToBasicPipe", model=graph.add("UNETLoader", FLUX), makes="BASIC_PIPE")
    graph.add("KSampler", model=graph.add("FromBasicPipe", basic_pipe=pipe))
    graph.add("KSampler", model=graph.add("TheirPatch", inputs=[{"name": "model", "type": "MODEL", "link": None}]))
    assert [each.node for each in there_and_back(graph.saved).changed] == ["1"]


@pytest.mark.parametrize("to_api", [False, True])
def test_a_wrapper_packs_model_is_named(to_api):
    graph = Graph()
    graph.add("WanVideoSampler", model=graph.add("WanVideoModelLoader", FLUX, makes="WANVIDEOMODEL"), makes="LATENT")
    result = there_and_back(graph.as_api() if to_api else graph.saved)
    assert (result.changed, result.models[0].parallel) == ([], False)
    assert "WanVideoModelLoader makes a model that only its own pack" in result.kept[0].text == result.models[0].reason


@pytest.mark.parametrize(
    ("kind", "file", "template"),
    [
        ("WanVideoModelLoader", "WanVideo/Wan2_1-T2V-1_3B_fp32.safetensors", "text_to_video_wan"),
        ("WanVideoModelLoader", "Wan2_2-I2V-A14B-HIGH_fp8_e4m3fn_scaled_KJ.safetensors", "video_wan2_2_14B_i2v"),
        ("WanVideoModelLoader", "wan2.2_ti2v_5B_fp16.safetensors", "video_wan2_2_5B_ti2v"),
        ("SeedVR2LoadDiTModel", "seedvr2_ema_3b_fp16.safetensors", "utility_seedvr2_3b_int8_upscale_video"),
    ],
)
def test_a_wrapper_packs_model_gets_the_stock_template_for_its_job(kind, file, template):
    graph = Graph()
    graph.add("OwnSampler", model=graph.add(kind, file, makes="OWN_DIT"), makes="LATENT")
    assert f"template {template} does the same job" in parallelise(graph.saved).models[0].reason


def test_each_template_that_is_named_exists_and_becomes_parallel():
    for name in TEMPLATES.values():
        assert any(each.parallel for each in parallelise(every_template()[name]).models), name


def test_a_loader_whose_placement_is_replaced_is_told_so():
    notes = [
        parallelise(chain(kind, "KSampler")).models[0].note for kind in ("UNETLoaderDisTorch2MultiGPU", "UNETLoader")
    ]
    assert "replaces this loader's device" in notes[0] and not notes[1]


def test_each_instance_of_a_subgraph_is_judged_by_its_own_file():
    graph = Graph()
    graph.subgraph("inside").add("UNETLoader", "never used")
    graph.add("inside"), graph.add("inside")
    prompt = {"2:1": {"inputs": {"unet_name": FLUX}}, "3:1": {"inputs": {"unet_name": "sd_xl.ckpt"}}}
    result = there_and_back(graph.saved, Host(prompt=prompt))
    assert len(result.changed) == 1
    assert [(each.node, each.parallel) for each in result.models] == [("2:1", True), ("3:1", False)]


@pytest.mark.parametrize(
    ("workflow", "reason"),
    [
        (chain("ParallelDiTLoader", file="flux.gguf"), "neither GGUF"),
        (chain("ParallelDiTLoader", "ParallelDiTStepCache"), "ParallelDiTStepCache needs this loader"),
        (chain("UNETLoader", APPLY, "ParallelDiTFastAttention"), "ParallelDiTFastAttention needs this node"),
    ],
)
def test_what_cannot_go_back_has_its_reason(workflow, reason):
    result = restore(workflow)
    assert (result.workflow, result.changed) == (workflow, [])
    assert reason in result.kept[0].text


def configs_of(workflow):
    nodes = flatten(workflow)
    ours = {at: node for at, node in nodes.items() if node.kind in (*STOCK, APPLY)}
    return {at: node.inputs["config"][1][0] if "config" in node.inputs else None for at, node in ours.items()}


def test_a_config_is_disconnected_for_the_stock_loaders_and_connected_again():
    example = json.loads(EXAMPLE.read_text())
    stock = restore(example)
    assert [each.text for each in stock.changed] == ["Its config was disconnected."] * 3
    assert len(stock.workflow["links"]) == len(example["links"]) - 3
    assert outline(parallelise(stock.workflow).workflow) == outline(example)


def test_converting_again_connects_a_config_that_was_added_since():
    graph = Graph()
    graph.add("ParallelDiTLoader", FLUX, inputs=[{"name": "config", "type": CONFIG, "link": None}])
    graph.add("ParallelDiTConfig", makes=CONFIG)
    result = parallelise(graph.saved)
    assert [each.text for each in result.changed] == ["Connected to Parallel DiT Config #2."]
    assert configs_of(result.workflow) == {"1": "2"} and len(result.workflow["nodes"][0]["inputs"]) == 1


@pytest.mark.parametrize("is_in_a_subgraph", [False, True])
def test_a_config_is_led_through_subgraphs_to_every_instance(is_in_a_subgraph):
    graph = Graph()
    inner = graph.subgraph("inner")
    inner.add("KSampler", model=inner.add("TheirLoader", FLUX))
    graph.subgraph("outer").add("inner")
    graph.add("outer"), graph.add("outer"), graph.add("UNETLoader", FLUX)
    (graph.subgraph("settings") if is_in_a_subgraph else graph).add("ParallelDiTConfig", makes=CONFIG)
    config = f"{graph.add('settings', makes=None)['id']}:7" if is_in_a_subgraph else "7"
    result = parallelise(graph.saved)
    assert list(configs_of(result.workflow).values()) == [config] * 3
    assert parallelise(result.workflow).changed == []
    assert Graph.uncounted(restore(result.workflow).workflow) == Graph.uncounted(graph.saved)


def test_with_two_configs_it_asks():
    graph = Graph()
    graph.add("UNETLoader", FLUX)
    for title, mode in (("Two", 0), ("Four", 0), ("Muted", 2)):
        graph.add("ParallelDiTConfig", makes=CONFIG, title=title, mode=mode)
    asked = parallelise(graph.saved)
    assert [(each.node, each.title) for each in asked.configs] == [("2", "Two"), ("3", "Four")]
    assert configs_of(asked.workflow) == {"1": None}
    for workflow in (graph.saved, asked.workflow):
        answered = parallelise(workflow, config="3")
        assert (configs_of(answered.workflow), answered.configs) == ({"1": "3"}, [])
    with pytest.raises(InputError, match=r"'1' is not a config node. Choose one of: 2, 3, 4"):
        parallelise(graph.saved, config="1")


def test_subgraphs_that_double_at_each_level_are_converted_up_to_the_limit():
    def nested(depth):
        graphs = [{"id": f"s{at}", "nodes": [{"id": n, "type": f"s{at + 1}"} for n in (1, 2)]} for at in range(depth)]
        subgraphs = [*graphs, chain("UNETLoader") | {"id": f"s{depth}"}]
        return {"nodes": [{"id": 1, "type": "s0"}], "definitions": {"subgraphs": subgraphs}}

    assert len(parallelise(nested(6)).changed) == 1
    with pytest.raises(InputError, match="over 10,000 nodes"):
        parallelise(nested(15))


def lines_run_by(function, *arguments):
    """A measure of work that is the same on any machine."""
    count, previous = itertools.count(), sys.gettrace()

    def trace(*event):
        next(count)
        return trace

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return next(count)


@pytest.mark.parametrize(("models", "between"), [(1, "Reroute"), (1, "CFGNorm"), (100, "CFGNorm")])
def test_two_thousand_nodes_are_converted_in_a_thousand_lines_of_python_each(models, between):
    graph = Graph()
    graph.add("ParallelDiTConfig", makes=CONFIG)
    for _ in range(models):
        node = graph.add("UnetLoaderGGUF", GGUF)
        for _ in range(2000 // models - 2):
            node = graph.add(between, model=node)
        node = graph.add("KSampler", model=node)
    ours = parallelise(graph.saved).workflow
    assert lines_run_by(parallelise, graph.saved) < 2000 * 1000
    nodes = flatten(ours)
    assert str(node["id"]) in downstream(nodes, list(nodes)[-1])


@pytest.mark.parametrize("to_api", [False, True])
@pytest.mark.parametrize("shape", ["apart", "from one loader", "in a chain"])
def test_going_back_to_stock_takes_work_in_proportion_to_the_nodes(to_api, shape):
    def work(count):
        graph = Graph()
        node = loader = graph.add("OtherLoader", FLUX)
        for _ in range(count):
            source = graph.add("OtherLoader", FLUX) if shape == "apart" else node if shape == "in a chain" else loader
            graph.add("KSampler", model=(node := graph.add(APPLY, model=source)))
        saved = graph.as_api() if to_api else graph.saved
        nodes = open_workflow(restore(saved).workflow, {}).read()
        assert [nodes[each.inputs["model"][1][0]].kind for each in nodes.values() if each.inputs] == [
            "OtherLoader"
        ] * count
        return lines_run_by(restore, saved)

    assert work(400) < 4.4 * work(100)


@pytest.mark.parametrize("path", sorted((REPOSITORY / "tests/saved").glob("*/*.prompt")), ids=lambda each: each.stem)
def test_a_workflow_in_the_apis_format_goes_to_stock_and_back(path):
    ours = json.loads(path.read_text())
    stock = restore(ours)
    assert stock.changed and all(stock.workflow[each.node]["class_type"] in PARALLEL for each in stock.changed)
    assert not any("config" in stock.workflow[each.node]["inputs"] for each in stock.changed)
    assert parallelise(stock.workflow).workflow == ours


@pytest.mark.parametrize("data", [None, [], {}, {"1": {"inputs": {}}}, {"version": 1}])
def test_what_is_in_neither_format_is_refused(data):
    with pytest.raises(InputError, match="not a workflow in the editor's format or the API's"):
        parallelise(data)


@pytest.mark.parametrize("damage", [{"nodes": [3]}, {"links": [[1]]}, {"nodes": [{"id": 1}]}, {"links": 7}])
def test_a_damaged_workflow_gets_a_message_and_is_left_as_it_was(damage):
    workflow = chain("TheirLoader", "KSampler") | damage
    before = json.dumps(workflow)
    with pytest.raises(InputError, match=r"not a workflow as ComfyUI saves it .* left as it is"):
        parallelise(workflow)
    assert json.dumps(workflow) == before


def test_reroutes_in_a_circle_lead_nowhere():
    workflow = chain("UNETLoader", "Reroute", "Reroute", "KSampler")
    workflow["links"][0][1] = 3
    assert path_to(parallelise(workflow).workflow, 4) == ["KSampler"]
