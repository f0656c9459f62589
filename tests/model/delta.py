"""Runs a kernel of the gated delta rule beside its twin, as `pdray check` does."""

from pdray.check.kernels import Inputs, delta_rule
from pdray.protocol.layers import Block, Mlp
from tests.model.driver import model_spec, runner_config


def against_twin(kernels, spec, rows, dtype, device="cpu", as_decodes=False):
    """The outputs and the states of each."""
    config = runner_config(model_spec(blocks=(Block(spec, Mlp(size=1)),)), dtype=dtype, device=device)
    return delta_rule(rows, as_decodes)(Inputs(config), kernels)
