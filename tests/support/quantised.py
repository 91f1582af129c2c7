"""The tiny checkpoints in each quantised format, each with the plain weights that it stands for."""

import json

import gguf
import numpy as np
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import save_file

from .loras import SMOOTHED
from .models import MODELS, metadata, seeded, weights

E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2
ROTATED = {"convrot": True, "convrot_groupsize": 256}
# The mark, comfy-kitchen's layout, its arguments, and what the columns must be a multiple of.
MARKED = {
    "fp8": ({"format": "float8_e4m3fn"}, "TensorCoreFP8Layout", {}, 1),
    "fp8_e5m2": ({"format": "float8_e5m2"}, "TensorCoreFP8Layout", {"dtype": E5}, 1),
    "int8": ({"format": "int8_tensorwise"}, "TensorWiseINT8Layout", {}, 8),
    "int8_convrot": (
        {"format": "int8_tensorwise"} | ROTATED,
        "TensorWiseINT8Layout",
        ROTATED | {"per_channel": True},
        256,
    ),
    "mxfp8": ({"format": "mxfp8"}, "TensorCoreMXFP8Layout", {}, 1),
    "nvfp4": ({"format": "nvfp4"}, "TensorCoreNVFP4Layout", {}, 1),
    "w4a4": ({"format": "convrot_w4a4"}, "TensorCoreConvRotW4A4Layout", {}, 256),
    "w4a8": ({"format": "asym_w4a8_int8"}, "AsymW4A8Int8Layout", {}, 256),
}
PLAIN = {"plain_e4m3fn": E4, "plain_e5m2": E5}
SAFETENSORS = [*PLAIN, "legacy_fp8", "fp8_in_metadata", "mixed", *MARKED]
# On the CPU too, stock rounds the input of these.
ROUNDS_INPUTS = ("int8", "int8_convrot", "w4a4", "w4a8", "mixed")
GGUF = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS", "BF16"]


def mark(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def is_quantised(name, tensor):
    """As in real files, the blocks' matrices are and the embedding and output layers are not."""
    return "blocks." in name and name.endswith(".weight") and tensor.ndim == 2 and min(tensor.shape) >= 48


def quantise(model, kind):
    """The file's tensors, its metadata, and the weights that they stand for."""
    original, header = weights(model), metadata(MODELS[model])
    if kind in PLAIN:
        tensors = {name: tensor.to(PLAIN[kind]) for name, tensor in original.items()}
        return tensors, header, {name: tensor.float() for name, tensor in tensors.items()}
    tensors, plain, marks = dict(original), dict(original), {}
    for number, name in enumerate(name for name, tensor in original.items() if is_quantised(name, tensor)):
        own = ("fp8", "nvfp4", "int8_convrot", "mxfp8")[number % 4] if kind == "mixed" else kind
        settings, layout, options, multiple = MARKED.get(own, MARKED["fp8"])
        if original[name].shape[1] % multiple:
            continue
        packed, layer = QuantizedTensor.from_float(original[name].float(), layout, **options), name[: -len(".weight")]
        marks[layer], plain[name] = settings, packed.dequantize().contiguous()
        for key, tensor in packed.state_dict(name).items():
            tensors[key] = tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor.contiguous()
        if own == "nvfp4" and layer.endswith(SMOOTHED):
            tensors[f"{layer}.pre_quant_scale"] = smoothing = 1 + 0.2 * seeded(layer, packed.shape[1])
            plain[name] = plain[name] * smoothing
        if own in ("fp8", "legacy_fp8") and number % 2:
            tensors[f"{layer}.input_scale"] = torch.tensor(0.02)
    if kind == "legacy_fp8":
        tensors = {
            name.replace(".weight_scale", ".scale_weight").replace(".input_scale", ".scale_input"): tensor
            for name, tensor in tensors.items()
        }
        tensors[f"{MODELS[model].prefix}scaled_fp8"] = torch.zeros(0, dtype=E4)
    elif kind == "fp8_in_metadata":
        header["_quantization_metadata"] = json.dumps({"layers": marks})
    else:
        tensors |= {f"{layer}.comfy_quant": mark(settings) for layer, settings in marks.items()}
    return tensors, header, plain


def write_quantised(model, kind, path):
    """Returns the weights that the file stands for."""
    if kind in GGUF:
        return write_gguf(model, gguf.GGMLQuantizationType[kind], path)
    tensors, header, plain = quantise(model, kind)
    save_file(tensors, path, header or None)
    return plain


def random_blocks(name, shape, kind):
    """The gguf package cannot make K or IQ types. Any bytes are one, once their fp16 scales are of a sensible size."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = (seeded(name, shape[0] * shape[1] // values, size) * 1e4).long().remainder(256).byte().numpy()
    # Where a block's scales are, and their proportions.
    known = {"Q4_K": (0, (1, 7.5)), "Q5_K": (0, (1, 15.5)), "Q2_K": (size - 4, (1, 1.5))}
    at, scales = known.get(kind.name, (0 if kind.name.startswith("IQ") else size - 2, (1,)))

    def scaled(factor):
        blocks[:, at : at + 2 * len(scales)] = (np.array(scales) * factor).astype(np.float16).view(np.uint8)
        return blocks.reshape(shape[0], -1)

    return scaled(1 / (gguf.dequantize(scaled(1.0), kind).std() * shape[1] ** 0.5))


def write_gguf(model, kind, path, tensors=None):
    """Like real converters, it drops a shape's leading 1s."""
    writer, plain = gguf.GGUFWriter(path, "flux"), {}
    for key, value in metadata(MODELS[model]).items():
        writer.add_string(key, value)
    for name, tensor in (tensors or weights(model)).items():
        values, own = tensor.float().numpy(), None
        while values.ndim > 1 and len(values) == 1:
            values = values[0]
        if is_quantised(name, tensor) and tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            own = kind
            is_random = "_K" in kind.name or kind.name.startswith("IQ")
            values = random_blocks(name, tensor.shape, kind) if is_random else gguf.quantize(values, kind)
        writer.add_tensor(name, values, raw_dtype=own)
        plain[name] = torch.tensor(gguf.dequantize(values, own) if own else values).view(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return plain
