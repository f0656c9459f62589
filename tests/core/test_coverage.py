"""An update is complete exactly when every value of every tensor has been written."""

from itertools import product
from random import Random

import pytest

from pdray.core.controller.coverage import Coverage
from pdray.protocol.updates import Part
from pdray.protocol.weight_layout import Window

TENSORS = {"a": Window(range(5), range(4)), "b": Window(range(3), range(1))}


@pytest.mark.parametrize("seed", range(20))
def test_parts_of_any_shape_add_up_as_their_cells_do(seed):
    random, coverage = Random(seed), Coverage(TENSORS)
    unwritten = {name: set(product(*window)) for name, window in TENSORS.items()}
    touched = set()
    while any(unwritten.values()):
        name = random.choice(list(TENSORS))
        window = Window(*(range(*sorted(random.sample(range(len(axis) + 1), 2))) for axis in TENSORS[name]))
        unwritten[name] -= set(product(*window))
        touched.add(name)
        assert coverage.add([Part(name, window)]) == ([] if unwritten[name] else [name])
        assert coverage.missing() == [name for name in TENSORS if unwritten[name]]
        assert coverage.missing(partial=True) == [name for name in TENSORS if unwritten[name] and name in touched]
