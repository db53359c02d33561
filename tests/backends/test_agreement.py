"""Back ends know no optimizer: any graph must give the same answer on each of them."""

import operator
import random

import pytest
import torch
from support import ADAMW, CASES, operands, plan_of

from fusestep._backends.aten.lowering import lower
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import PARAM, Domain, Operand, Role
from fusestep._native import Path
from fusestep._runtime import execution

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
    """New values for some of the per-element operands."""
    choices = random.Random(seed)
    values = [*elements, *scalars]
    for _ in range(choices.randrange(8)):
        values.append(choices.choice(OPERATIONS)(choices.choice(values), choices.choice(values)))
    written = choices.sample(range(len(elements)), choices.randint(1, len(elements)))
    return {position: choices.choice(values[-6:]) for position in written}


@pytest.mark.parametrize("path", Path, ids=lambda path: path.name)
@pytest.mark.parametrize("first", range(0, 150, 15))
def test_random_graphs(path, first, ran):
    for seed in range(first, first + 15):
        tracer = Tracer()
        own = [*operands(3), Operand(Role.TENSOR, "count", Domain.TENSOR)]
        leaves = list(map(tracer.load, own))
        results = random_rule(seed, leaves[:3], [leaves[3], tracer.scalar("s")]) | {3: leaves[3] + 1}
        graph = tracer.graph(own, ["s"], {own[position]: value for position, value in results.items()})

        entry = [*torch.randn(3, 19, dtype=torch.float64), torch.tensor(1.5, dtype=torch.float64)]
        expected = [tensor.clone() for tensor in entry]
        before = [tensor.clone() for tensor in entry]
        for position, value in random_rule(seed, before[:3], [before[3], before[3].new_tensor(-0.7)]).items():
            expected[position].copy_(value)
        expected[3] += 1

        execution.run(plan_of(graph, [[tensor] for tensor in entry], (-0.7,), path))
        torch.testing.assert_close(entry, expected, rtol=1e-11, atol=1e-12, msg=f"seed {seed}")
    assert ran == {"interpreter" if path is Path.DIFFERENTIABLE else path.name.lower(): 15}


@pytest.mark.parametrize(("case", "calls", "temporaries"), [(CASES[0], 1, 0), (CASES[2], 3, 0), (ADAMW, 8, 1)], ids=str)
def test_rules_lower_to_no_more_calls_and_temporaries_than_pytorch_makes(case, calls, temporaries):
    program = lower(case.graph())
    assert len(program.instructions) == calls
    assert sum(not step.in_place for step in program.instructions) == temporaries
    assert not program.stores


@pytest.mark.parametrize(
    ("misuse", "message"),
    [(bool, "`if` can ask only"), (lambda x: x % 2, "on scalars only")],
)
def test_what_a_rule_cannot_do_is_an_error(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse(Tracer().load(PARAM))
