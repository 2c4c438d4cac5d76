"""Rewrites a small checkpoint in each quantised format. Each writer leaves `model` with the weights it stored."""

import json

import torch
from safetensors.torch import save_file


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def declare(folder, quantization_config, **others):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization_config} | others))


def _save(folder, model, stored, quantization_config):
    tensors = {name: value for name, value in model.named_parameters() if name.removesuffix(".weight") not in stored}
    tensors |= {f"{module}.{part}": value for module, parts in stored.items() for part, value in parts.items()}
    save_file({name: value.detach().contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    declare(folder, quantization_config)


def random_codes(module, bits, groups):
    """Codes [outputs, inputs], scales and zeros [outputs, groups]. `groups` names each input's group."""
    outputs, count = module.out_features, int(groups.max()) + 1
    codes, zeros = torch.randint(2**bits, module.weight.shape), torch.randint(2**bits, (outputs, count))
    scales = ((torch.rand(outputs, count) + 0.5) * 0.4 / 2**bits).half()
    module.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
    return codes, scales, zeros


def words(codes, bits, lanes=None):
    """Packs the last axis into int32 words."""
    codes = codes.unflatten(-1, (-1, 32 // bits))
    return sum(codes[..., lane] << bits * place for place, lane in enumerate(lanes or range(32 // bits))).int()


def awq_tensors(codes, scales, zeros):
    lanes = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, lanes), "qzeros": words(zeros.T, 4, lanes), "scales": scales.T}


def gptq_tensors(codes, scales, zeros, groups, bits, layout):
    ones = words(torch.ones_like(zeros.T), bits) * (layout == "gptq")
    qzeros = words(zeros.T, bits) - ones
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}


def write_awq(folder, model, group_size=32, kept=()):
    stored = {
        name: awq_tensors(*random_codes(module, 4, torch.arange(module.in_features) // group_size))
        for name, module in projections(model).items()
        if not any(part in name for part in kept)
    }
    settings = {"bits": 4, "group_size": group_size, "version": "gemm", "modules_to_not_convert": list(kept)}
    _save(folder, model, stored, {"quant_method": "awq", "zero_point": True} | settings)


def write_gptq(folder, model, shared_order=True, **settings):
    settings = {"bits": 4, "group_size": 32, "desc_act": False, "checkpoint_format": "gptq", "sym": False} | settings
    stored, orders = {}, {}
    for name, module in (projections(model) | ({"lm_head": model.lm_head} if settings.get("lm_head") else {})).items():
        width, bits = module.in_features, settings["bits"]
        for pattern, changes in settings.get("dynamic", {}).items():
            bits = changes["bits"] if name.endswith(pattern.removeprefix("+:.*")) else bits
        groups = torch.arange(width) // (width if settings["group_size"] == -1 else settings["group_size"])
        if settings["desc_act"]:  # projections of one input are given one order
            groups = groups[orders.setdefault(width if shared_order else name, torch.randperm(width))]
        stored[name] = gptq_tensors(*random_codes(module, bits, groups), groups, bits, settings["checkpoint_format"])
    _save(folder, model, stored, {"quant_method": "gptq"} | settings)


def write_fp8(folder, model, block=None):
    """In blocks, by transformers' own quantiser."""
    stored = {}
    for name, module in projections(model).items():
        weight = module.weight.data
        if block:
            values, scale = _fp8_blocks(weight, block)
            stored[name] = {"weight": values, "weight_scale_inv": scale}
            scale = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        else:
            scale = weight.abs().max() / 448
            values = (weight / scale).to(torch.float8_e4m3fn)
            stored[name] = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
        module.weight.data = values.float() * scale
        assert (module.weight - weight).norm() < 0.04 * weight.norm()
    _save(folder, model, stored, {"quant_method": "fp8", "weight_block_size": block})


def _fp8_blocks(weight, block):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    tensors = Fp8Quantize(quantizer).convert({"layer.weight": [weight]})
    return tensors["layer.weight"], tensors["layer.weight_scale_inv"]


def write_compressed(folder, model, ignore=("lm_head",), targets=("Linear",), activations=None, **weights):
    """Quantised, packed, described and unpacked again by the compressed-tensors library."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    group = {"targets": list(targets), "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=list(ignore)))
    quantized = [module for module in model.modules() if hasattr(module, "weight_scale")]
    for module in quantized:
        rows, columns = torch.atleast_2d(module.weight_scale).shape
        blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(module, name):
                getattr(module, name).data.copy_(value.view_as(getattr(module, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for module in quantized:
        module.quantization_enabled = False  # activations stay in 16 bits
