"""One step's copies. A bucket is stepped while the later ones come from the device, and the earlier ones go back."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from fusestep._native import Plan
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.distributed.reductions import spans_ranks
from fusestep._runtime.distributed.shards import local_part
from fusestep._runtime.offload import lanes
from fusestep._runtime.offload.twins import Twin
from fusestep._runtime.planning import revise
from fusestep._runtime.program import Arguments, Nested, Stage, Work
from fusestep._torch_internals.tensors import increment_versions

BUCKET = 32 << 20  # bytes of weights, unless one tensor has more


@dataclass
class _Bucket:
    twins: list[Twin] = field(default_factory=list)
    size: int = 0
    arrival: lanes.Done = field(default_factory=lanes.Done)
    is_back: bool = False


class Copies:
    """Brings weights and gradients to their twins, and the weights back."""

    def __init__(self, twins: list[Twin], gradients: dict[int, Tensor]) -> None:
        """`gradients` maps the id of a stand-in to the gradient on the device that is to be copied for it."""
        self._gradients = gradients
        self.has_begun = False  # whether the step may have written to a twin
        self.has_cloned_gradients = False
        self._buckets: list[_Bucket] = []
        filling: dict[object, _Bucket] = {}
        for twin in twins:
            # A DTensor counts with its whole size, so all ranks have the same buckets.
            device, size = twin.param.device, twin.param.numel() * twin.param.itemsize
            if device not in filling or filling[device].size + size > BUCKET:
                self._buckets.append(_Bucket())
                filling[device] = self._buckets[-1]
            filling[device].twins.append(twin)
            filling[device].size += size

    def start(self) -> None:
        """Starts all copies to the host. They follow `backward()`, and whatever else has written the tensors."""
        for device in {bucket.twins[0].param.device for bucket in self._buckets}:
            lanes.to_host(device).follow_device()
        for bucket in self._buckets:
            pairs = [(twin.weight, local_part(twin.param)) for twin in bucket.twins]
            grads = [(twin.grad, self._gradients.get(id(twin.stand_in))) for twin in bucket.twins]
            pairs += [(target, grad) for target, grad in grads if grad is not None]
            with Uninterrupted():  # or nothing would wait for a copy that has started
                bucket.arrival = lanes.to_host(pairs[0][1].device).copy(pairs)

    def wait(self) -> None:
        """Returns when everything is on the host."""
        for bucket in self._buckets:
            bucket.arrival.hold_host()

    def with_device_gradients(self, plan: Plan) -> Plan:
        """Returns the plan to take the norm from, so that the first bucket need not wait for the last copy."""
        if self._gradients:
            twins = {id(twin.stand_in): twin for bucket in self._buckets for twin in bucket.twins}
            changes = [
                (entry.position, [local_part(twins[key].param), self._gradients[key], *entry.state], None)
                for entry in plan.entries()
                if (key := id(entry.param)) in self._gradients
            ]
            revise(plan := plan.select(list(range(plan.size))), changes)  # type: ignore[arg-type]
        return plan

    def parts_of(self, plan: Plan, arguments: Arguments) -> Iterator[Work]:
        """Splits a plan by bucket. Each part waits for its tensors, is stepped, and sends its weights back."""
        for part, buckets in self._split(plan):
            yield Stage(partial(self._begin, buckets), writes=False)
            yield Nested(part, arguments)
            yield Stage(partial(self._send_back, buckets), writes=False)

    def _split(self, plan: Plan) -> list[tuple[Plan, list[_Bucket]]]:
        scheduled = plan.scheduled_graphs()
        # Sums over all tensors, stacks of matrices and collectives each take their entries together.
        if plan.matrix_count or any(graph.totals for graph in scheduled) or (scheduled and spans_ranks(plan)):
            return [(plan, self._buckets)]
        number_of = {id(twin.stand_in): n for n, bucket in enumerate(self._buckets) for twin in bucket.twins}
        positions: dict[int, list[int]] = defaultdict(list)
        for position, param in enumerate(plan.params_and_gradients()[0]):
            positions[number_of.get(id(param), -1)].append(position)  # those with no twin wait for nothing
        return [(plan.select(positions[n]), self._buckets[max(n, 0) : n + 1]) for n in sorted(positions)]

    def begin(self) -> None:
        """Prepares for another package's step. It may write any twin, and keep a gradient until the next step."""
        self._begin(self._buckets)
        self.has_cloned_gradients = True
        for stand_in in (twin.stand_in for bucket in self._buckets for twin in bucket.twins):
            stand_in.grad = None if stand_in.grad is None else stand_in.grad.clone()

    def _begin(self, buckets: list[_Bucket]) -> None:
        for bucket in buckets:
            bucket.arrival.hold_host()
        self.has_begun = True

    def _send_back(self, buckets: list[_Bucket]) -> None:
        # The device is done with the old weights, since their copy to the host came after all its work.
        for bucket in (bucket for bucket in buckets if not bucket.is_back):
            pairs = [(local_part(twin.param).detach(), local_part(twin.stand_in)) for twin in bucket.twins]
            with Uninterrupted():
                lanes.to_device(pairs[0][0].device).copy(pairs).hold_device()
            increment_versions([twin.param for twin in bucket.twins if twin.param is not local_part(twin.param)])
            bucket.is_back = True

    def finish(self) -> None:
        """Ends the step, however far it came. The gradients may then be freed, and the device has what was written."""
        self.wait()
        if self.has_begun:
            self._send_back(self._buckets)
        for twin in (twin for bucket in self._buckets for twin in bucket.twins):
            twin.stand_in.grad = None
