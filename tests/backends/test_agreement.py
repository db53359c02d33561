"""Back ends know no optimizer: any graph must give the same answer on each of them."""

import operator
import random

import pytest
import torch
from support import ADAMW, CASES

from fusestep import _runtime
from fusestep._backends.aten.lowering import lower
from fusestep._compiler import Tracer
from fusestep._native import Batch, Path

pytestmark = pytest.mark.gpu

# Each works on traced values and on tensors alike.
OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda x, y: x / (y * y + 1),
    lambda x, y: 2 / (y * y + 1) - x,
    lambda x, y: x + 0.5 * y * x,
    lambda x, y: x - 3 * y / (x * x + 2),
    lambda x, y: -x,
    lambda x, y: x.detach(),
    lambda x, y: (x * x).sqrt(),
    lambda x, y: x.maximum(y),
    lambda x, y: x.minimum(y),
    lambda x, y: x.lerp(y, 0.75),
    lambda x, y: x.lerp(y, x),
    lambda x, y: x.abs() * y.sign(),
    lambda x, y: x.where(y > 0.123, y),
    lambda x, y: x * (y < 0.123),
]


def random_rule(seed, elements, scalars):
    """New values for some of the per-element columns."""
    choices = random.Random(seed)
    values = [*elements, *scalars]
    for _ in range(choices.randrange(8)):
        values.append(choices.choice(OPERATIONS)(choices.choice(values), choices.choice(values)))
    written = choices.sample(range(len(elements)), choices.randint(1, len(elements)))
    return {column: choices.choice(values[-6:]) for column in written}


@pytest.mark.parametrize("path", Path, ids=lambda path: path.name)
@pytest.mark.parametrize("first", range(0, 150, 15))
def test_random_graphs(path, first, ran):
    for seed in range(first, first + 15):
        tracer = Tracer()
        leaves = [tracer.column(), tracer.column(), tracer.column(), tracer.column(per_element=False)]
        results = random_rule(seed, leaves[:3], [leaves[3], tracer.number(0)])
        graph = tracer.graph(leaves, results | {3: leaves[3] + 1})

        row = [*torch.randn(3, 19, dtype=torch.float64), torch.tensor(1.5, dtype=torch.float64)]
        expected = [tensor.clone() for tensor in row]
        before = [tensor.clone() for tensor in row]
        for column, value in random_rule(seed, before[:3], [before[3], before[3].new_tensor(-0.7)]).items():
            expected[column].copy_(value)
        expected[3] += 1

        _runtime.run(_runtime.survey([Batch(graph, (-0.7,), [[tensor] for tensor in row], path)]))
        torch.testing.assert_close(row, expected, rtol=1e-11, atol=1e-12, msg=f"seed {seed}")
    assert ran == {"interpreter" if path is Path.DIFFERENTIABLE else path.name.lower(): 15}


@pytest.mark.parametrize(("case", "calls", "temporaries"), [(CASES[0], 1, 0), (CASES[2], 3, 0), (ADAMW, 8, 1)], ids=str)
def test_rules_lower_to_no_more_calls_and_temporaries_than_pytorch_makes(case, calls, temporaries):
    program = lower(case.graph())
    assert len(program.instructions) == calls
    assert sum(not step.in_place for step in program.instructions) == temporaries
    assert not program.stores


@pytest.mark.parametrize(
    ("misuse", "message"),
    [(bool, "`if` can ask only"), (lambda x: x**2.5, "of scalars only")],
)
def test_what_a_rule_cannot_do_is_an_error(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse(Tracer().column())
