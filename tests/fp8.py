"""Checkpoints in FP8, quantised a block at a time by the trainers' formula, with their dequantised twins."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load, save_file

from tests.models import save_random_model

FP8 = torch.float8_e4m3fn
CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_CONVERTED = re.compile(r".*\.([qkvo]_proj|(gate|up|down|out)_proj|in_proj_(qkv|z|qkvz))\.weight")


def blocks_of(matrix):
    for row, column in product(*(range(-(-size // 128)) for size in matrix.shape)):
        yield (row, column), (slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128))


def quantize_by_hand(matrix):
    values, scales = torch.empty(matrix.shape, dtype=FP8), torch.empty([-(-size // 128) for size in matrix.shape])
    for index, block in blocks_of(matrix):
        scales[index] = matrix[block].float().abs().max().clamp(min=1e-10) / 448
        values[block] = (matrix[block].float() * (1 / scales[index])).clamp(-448, 448).to(FP8)
    return values, scales


def dequantize_by_hand(values, scales):
    matrix = values.float()
    for index, block in blocks_of(matrix):
        matrix[block] *= scales[index].float()
    return matrix


def uneven(matrix):
    """Random blocks all have much the same scale, which would hide one that is taken for another."""
    generator, matrix = torch.Generator().manual_seed(matrix.numel()), matrix.clone()
    for _, block in blocks_of(matrix):
        matrix[block] *= 0.4 + torch.rand((), generator=generator)
    return matrix


def in_fp8(tensors: dict, kept=(), scale_dtype=torch.float32) -> dict:
    """As slime sends them. A name that contains one of `kept` stays as it is."""
    converted = dict(tensors)
    for name, tensor in tensors.items():
        if _CONVERTED.fullmatch(name) and not any(module in name for module in kept):
            converted[name], scales = quantize_by_hand(tensor)
            converted[f"{name}_scale_inv"] = scales.to(scale_dtype)
    return converted


def dequantized(tensors: dict) -> dict:
    return {
        name: dequantize_by_hand(tensor, tensors[f"{name}_scale_inv"]) if tensor.dtype == FP8 else tensor
        for name, tensor in tensors.items()
        if not name.endswith("_scale_inv")
    }


class Fp8Checkpoint:
    """Three folders made from a model's: in floats (`source`), in FP8 (`folder`), and for transformers (`twin`)."""

    def __init__(self, source: Path, kept=(), scale_dtype=torch.float32):
        self.source, self.folder, self.twin = source, Path(f"{source}-fp8"), Path(f"{source}-dequantized")
        self.floats = load((source / "model.safetensors").read_bytes())  # not mapped, as the file is saved over
        self.floats |= {name: uneven(tensor) for name, tensor in self.floats.items() if _CONVERTED.fullmatch(name)}
        self.tensors = in_fp8(self.floats, kept, scale_dtype)
        for folder in self.folder, self.twin:
            shutil.copytree(source, folder)
        for folder, tensors in (
            (source, self.floats),
            (self.folder, self.tensors),
            (self.twin, dequantized(self.tensors)),
        ):
            save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
        set_quantization(self.folder, CONFIG | {"modules_to_not_convert": ["lm_head", *kept]})


def save_fp8_model(folder: Path, family: str, seed: int = 0, **config_overrides) -> Fp8Checkpoint:
    """Its matrices have several blocks each way, the last of them partial."""
    sizes = {"hidden_size": 160, "intermediate_size": 300}
    return Fp8Checkpoint(save_random_model(folder, family, seed, **sizes | config_overrides))


def set_quantization(folder: Path, quantization: dict) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))
