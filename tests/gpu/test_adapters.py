"""A GPU merges an adapter to the same bits as a CPU, awake or asleep."""

import pytest
import torch

from pdray.model.adapter import Change, merged_rows
from tests.adapters import retrain, watching_writes, with_adapter
from tests.gpu.setup import DEVICE, MARKS, BFloat16Checkpoint, launch_in_bfloat16

pytestmark = MARKS


def merged_on_cpu(model):
    layers = {name: each for name, each in model.base_model.model.named_modules() if hasattr(each, "lora_A")}
    for name, layer in layers.items():
        factors = layer.lora_B.default.weight.detach().cpu(), layer.lora_A.default.weight.detach().cpu()
        base = layer.base_layer.weight.detach().cpu().bfloat16()
        rows = merged_rows(Change(None, factors, layer.scaling["default"]), base, torch.device("cpu"))
        yield f"{name}.weight", torch.cat([values for _, values in rows])


@pytest.mark.parametrize("settings", [{}, {"memory_fraction": 0.5}], ids=["staged on the GPU", "beside a trainer"])
def test_each_adapter_gives_the_bits_that_a_cpu_does(shared_ray, tmp_path, settings):
    base = BFloat16Checkpoint(tmp_path, 0)
    model = with_adapter(base.folder).to(DEVICE)
    with launch_in_bfloat16(base, prefill=0, **settings) as engine:
        for seed, level in enumerate([0, 1, 2]):
            engine.update_weights(retrain(model, 9))
            engine.sleep(level)
            with watching_writes() as names:
                engine.update_weights(retrain(model, seed))
            engine.wake_up()
            assert bool(names) == (level == 2)
            checksums = engine.weights_checksums()
            engine.update_weights(base.tensors() | dict(merged_on_cpu(model)))
            assert engine.weights_checksums() == checksums
            engine.update_weights(base.tensors())
