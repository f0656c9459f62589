import pytest

from pdray.protocol.errors import LaunchError
from pdray.protocol.layers import Experts
from pdray.protocol.parallelism import require_fit
from pdray.protocol.settings import Settings
from tests.model.driver import model_spec

DENSE = model_spec(num_heads=12, num_kv_heads=4)
MOE = model_spec(num_heads=16, num_kv_heads=2, experts=Experts(num_experts=8, per_token=2, size=16, normalize=True))


@pytest.mark.parametrize(
    ("spec", "sizes", "message"),
    [
        (DENSE, {"tp": 3}, "^tp cannot be 3 .* from 1, 2, 4, 12$"),
        (DENSE, {"tp": 2, "prefill_tp": 8}, "^prefill_tp cannot be 8"),
        (MOE, {"decode_tp": 16}, "^decode_tp cannot be 16 .* 8 experts; choose from 1, 2, 4, 8$"),
        (DENSE, {"dp_attention": 2}, "needs a model with experts"),
        (MOE, {"dp_attention": 3}, "from 1, 2, 4, 8$"),
        (MOE, {"dp_attention": 2, "tp": 2}, "cannot both"),
    ],
)
def test_size_that_does_not_fit_is_refused_with_those_that_do(spec, sizes, message):
    with pytest.raises(LaunchError, match=message):
        require_fit(spec, Settings(model="m", **sizes))
    require_fit(spec, Settings(model="m", prefill_tp=4, decode_tp=2))
