"""The invariant arithmetic, and what it relies on in torch: each row's bits are those that it has alone."""

import math

import pytest
import torch

from pdray.model.arithmetic import FASTEST, INVARIANT
from tests.model.driver import DEVICES
from tests.model.test_native_kernels import two_threads

OPERATIONS = {
    "sum": lambda arithmetic, rows: arithmetic.sum(rows.float(), 1),
    "log_softmax": lambda arithmetic, rows: arithmetic.log_softmax(rows),
    "top": lambda arithmetic, rows: arithmetic.top(rows, min(5, rows.shape[1]))[0],
    "sigmoid": lambda arithmetic, rows: arithmetic.sigmoid_(rows.clone()),
    "add_product": lambda arithmetic, rows: arithmetic.add_product_(rows.clone(), rows.flip(1), rows[:, :1] / 9),
    "exp": lambda _, rows: rows.float().exp(),
    "log": lambda _, rows: rows.float().abs().log(),
    "log in float64": lambda _, rows: rows.double().abs().log(),
    "cos": lambda _, rows: (1000 * rows.float()).cos(),
    "sin": lambda _, rows: (1000 * rows.float()).sin(),
    "a router's softmax": lambda _, rows: rows[:, :1024].softmax(1, dtype=torch.float32),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_row_has_the_bits_that_it_has_alone(name, dtype, device):
    operation = OPERATIONS[name]
    torch.manual_seed(0)
    for shape in (300, 1), (90, 7), (50, 130), (3, 70_001):
        rows = (3 * torch.randn(shape)).to(device, dtype)
        alone = torch.cat([operation(INVARIANT, row) for row in rows.split(1)])
        with two_threads():
            assert torch.equal(operation(INVARIANT, rows), alone)
            assert torch.equal(operation(INVARIANT, rows[1:2]), alone[1:2])
        tolerance = max(1e-5, 2 * torch.finfo(alone.dtype).eps) * (math.sqrt(shape[1]) if name == "sum" else 1)
        torch.testing.assert_close(alone, operation(FASTEST, rows), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [40, 5000])
@pytest.mark.parametrize("count", [0, 1, 7, 40])
def test_of_equal_values_the_leftmost_comes_first(count, width, device):
    choices = torch.tensor([-math.inf, -2.5, -1e-40, -0.0, 0.0, 3.0], device=device)
    torch.manual_seed(0)
    rows = torch.stack([choices[torch.randint(most, [width])] for most in range(1, 7)])
    values, columns = INVARIANT.top(rows, count)
    assert columns.tolist() == [sorted(range(width), key=lambda i: -row[i])[:count] for row in rows.tolist()]
    assert torch.equal(values, rows.topk(count).values)
