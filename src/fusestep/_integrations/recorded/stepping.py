"""Takes each step of a recorded optimizer: by a replay if there is one or one can be learned, and else by its class."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.frontend.recording.recorder import Recorder, Restart
from fusestep._integrations.recorded import learning
from fusestep._integrations.recorded.distinctions import distinctions_of
from fusestep._integrations.recorded.modes import as_if_training
from fusestep._integrations.recorded.reach import reach_of
from fusestep._integrations.recorded.rehearsals import LOSS, ClosureCalled, Rehearsal
from fusestep._integrations.recorded.replays import Outcome, Replay
from fusestep._integrations.recorded.storing import Keeper
from fusestep._integrations.recorded.unrecorded import after_first_call, prepare_gradients, step_with_closure
from fusestep._native import _C, Plan, Reason
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime import records
from fusestep._runtime.groups import name_of, params_of
from fusestep._runtime.measuring import is_set
from fusestep._runtime.offload.copies import Copies
from fusestep._runtime.offload.twins import Twins
from fusestep._runtime.options import PLAIN, StepOptions
from fusestep._runtime.planning import plan_kinds
from fusestep._runtime.state.storage import Storage
from fusestep._runtime.step import step as run_step
from fusestep._torch_internals.modes import is_recording
from fusestep._torch_internals.optimizers import step_without_hooks
from fusestep.optim._offload import seen_from_host

_MOST_REPLAYS = 8
_MOST_HELPERS = 64  # functions and classes that an optimizer holds
_FIRST_AUDIT = 256  # after so many replays. Then the intervals double
_FREE_ATTEMPTS = 8  # to learn a replay. Each further attempt is followed by a longer pause
_FREE_FAILURES = 3  # failed recordings in a row, with no replay yet, before it pauses between attempts
_STEPS_FOR_AN_ATTEMPT = 32  # so many replayed steps earn another free attempt
_STEPS_BEFORE_GIVING_UP = 4  # the first few may differ from all others
_UNSUITED = Reason.OVERLAP | Reason.STORAGE | Reason.INDIRECT | Reason.DEVICE | Reason.NO_KERNEL
_FIRST_STEP = "its first step, which makes the state, is its own"


class Stepper:
    """Takes one optimizer's steps, and keeps the replays that it has learned."""

    def __init__(self) -> None:
        self.keeper, self.twins = Keeper(), Twins()
        self.copies: Copies | None = None  # during a step with `offload`
        self.reason: str | None = _FIRST_STEP  # why the last step was the class's own
        self._replays: list[tuple[Any, Replay]] = []  # each with its key, the most recently used first
        self._varying: set[Any] = set()  # state keys and lines whose one-element tensors are no host values
        self.reach_of = lru_cache(_MOST_HELPERS)(reach_of)  # a global cache would keep closures alive
        self._replayed, self._next_audit = 0, _FIRST_AUDIT
        self._attempts = 0.0
        self._failures = 0  # in a row, while there is no replay
        self._pause = 0  # steps until the next attempt
        self._calls_closure_first: bool | None = None
        self.steps = 0
        self._has_warned = False
        self.on_giving_up: Callable[[Any, str], None] | None = None
        self._steps_as_class = 0  # in a row

    def check_storage(self, optimizer: Any, storage: Storage) -> None:
        """Raises unless the optimizer's state can be stored so, for which its step has to be recorded."""
        trial = Stepper()
        trial.keeper.storage, trial.keeper.has_encoded = storage, self.keeper.has_encoded
        trial.keeper.dtypes = dict(self.keeper.dtypes)
        trial.keeper.look_at(params_of(optimizer.param_groups))
        if trial.keeper.is_active and (reason := trial.foresee(optimizer)):
            option = f"state_bits={storage.state_bits}" if storage.state_bits else f"precision={storage.precision!r}"
            raise ValueError(
                f"{option} needs a step that can be recorded, but {type(optimizer).__name__}'s cannot: {reason}"
            )

    def set_storage(self, optimizer: Any, storage: Storage) -> None:
        """Gives the state back to the class. The next step converts it."""
        if storage != self.keeper.storage:
            if self.keeper.has_encoded:
                self.keeper.decode(optimizer.state)
            self.keeper.is_active = storage != Storage()
            self.keeper.counters.clear()  # a checkpoint would lack those that the new storage does not use
            self.keeper.storage, self._replays, self._attempts, self._pause = storage, [], 0.0, 0
            self._failures = 0

    def step(self, optimizer: Any, options: StepOptions, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes a step, and returns what the class's would."""
        if self._pause:
            self._pause -= 1
            return self._step_as_class(optimizer, options, args, kwargs)
        closure = args[0] if args else kwargs.get("closure")
        if len(args) + len(kwargs) > (closure is not None or "closure" in kwargs or args == (None,)):
            self.reason = "its step was given arguments"
        elif closure is not None and not (callable(closure) and self.begins_with_closure(optimizer)):
            self.reason = "it does not begin by calling its closure"
        else:
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
                args, kwargs = (after_first_call(closure, loss),), {}
            try:
                result = self._step_on_kernels(optimizer, options, closure is not None)
                self.reason, self.steps, self._steps_as_class = None, self.steps + 1, 0
                return loss if result is LOSS else result
            except Unrecordable as refusal:
                self.reason = str(refusal)
        return self._step_as_class(optimizer, options, args, kwargs)

    def foresee(self, optimizer: Any) -> str | None:
        """Returns why a step would now be the class's own, or None. It changes nothing."""
        try:
            _check_attributes(optimizer)
            with seen_from_host(optimizer, has_values=True), as_if_training(optimizer):
                self.keeper.look_at(params := params_of(optimizer.param_groups))
                has_gradients = any(param.grad is not None for param in params)
                (learning.learn if has_gradients else learning.check)(optimizer, self.keeper, self._varying, False)
        except Unrecordable as refusal:
            return str(refusal)
        return None

    def begins_with_closure(self, optimizer: Any) -> bool:
        """Returns whether the closure can be called ahead of the step. Only then can its gradients be looked at."""
        if self._calls_closure_first is None:
            self._calls_closure_first = False

            def stop() -> None:
                raise ClosureCalled

            with suppress(Unrecordable, Restart, Exception):
                _check_attributes(optimizer)
                rehearsal, recorder = Rehearsal(optimizer), Recorder(set())
                actors = learning.actors_of(optimizer, self.keeper)
                for tensor, _ in rehearsal.before.host_values:
                    recorder.add_host_value(tensor)
                try:
                    rehearsal.run(recorder, actors, stop)  # it knows no parameter, and so refuses any use of one
                except ClosureCalled:
                    self._calls_closure_first = not recorder.refusal
                finally:
                    rehearsal.undo()
        return self._calls_closure_first

    def _step_on_kernels(self, optimizer: Any, options: StepOptions, has_closure: bool) -> Any:
        """Raises `Unrecordable`, with nothing changed, if the step has to be the class's own."""
        if is_recording():
            raise Unrecordable("a tracer is recording")
        try:
            _check_attributes(optimizer)
            params = params_of(groups := optimizer.param_groups)
            digest, states = _C.fingerprint(params, optimizer.state)
            layout = digest, has_closure, [len(group["params"]) for group in groups]
            key = layout, self._replays and distinctions_of(optimizer, params)
            if self._replayed >= self._next_audit:
                self._audit(optimizer, key, states, has_closure)
            for at, (known, replay) in enumerate(self._replays):
                if known == key and (outcome := self._replay(optimizer, options, replay, states, has_closure)):
                    self._replays.insert(0, self._replays.pop(at))
                    self._replayed += 1
                    self._attempts = max(self._attempts - 1 / _STEPS_FOR_AN_ATTEMPT, 0.0)
                    return outcome.result
            replay = self._learn(optimizer, params, states, has_closure)
            key = layout, distinctions_of(optimizer, params)
            if not (outcome := self._replay(optimizer, options, replay, states, has_closure)):
                raise Unrecordable("it does something else each time that it runs")
        except Unrecordable as refusal:
            if refusal.args != (_FIRST_STEP,):
                self._count_attempt(has_failed=True)
            raise
        self._replays = [(key, replay), *self._replays[: _MOST_REPLAYS - 1]]
        self._count_attempt(has_failed=False)
        return outcome.result

    def _audit(self, optimizer: Any, key: Any, states: list[Any], has_closure: bool) -> None:
        """Records all parameters again, in case the step has come to tell them apart in a way that went unseen."""
        self._next_audit *= 2
        if self.copies:
            self.copies.wait()
        for replay in [replay for known, replay in self._replays if known == key]:
            with Uninterrupted():
                holds = replay.rehearse(rehearsal := Rehearsal(optimizer), states, self.keeper, has_closure)
                rehearsal.undo()
            if holds and not learning.is_confirmed(replay, optimizer, self.keeper, self._varying, has_closure):
                self._replays = []
                warnings.warn(
                    f"{type(optimizer).__name__} has begun to treat parameters differently that fusestep had found "
                    f"alike. Some of its last {self._replayed} steps may differ from the class's own.",
                    stacklevel=2,
                )
            if holds:
                return

    def _learn(self, optimizer: Any, params: list[Tensor], states: list[Any], has_closure: bool) -> Replay:
        identities = list(map(id, params))  # what is known of other parameters would keep their memory
        self._replays = [known for known in self._replays if list(map(id, known[1].params)) == identities]
        self.keeper.look_at(params)
        if not (self.steps or any(states) or self.keeper.is_active):
            raise Unrecordable(_FIRST_STEP)  # whose kernels would serve only once
        if self.copies:  # learning reads the weights
            self.copies.wait()
        return learning.learn(optimizer, self.keeper, self._varying, has_closure)

    def _count_attempt(self, has_failed: bool) -> None:
        """Counts an attempt to learn a replay, and pauses after too many, since each takes as long as many steps."""
        self._failures = self._failures + 1 if has_failed and not self._replays else 0
        if self._failures >= _FREE_FAILURES:
            self._pause = 16 * 8 ** (self._failures - _FREE_FAILURES)
        elif not self._failures and (has_failed or not self.keeper.is_active):
            self._attempts += 1
            if self._attempts > _FREE_ATTEMPTS:
                self._pause = 2 ** int(self._attempts - _FREE_ATTEMPTS + 3)
                self.reason = self.reason if has_failed else "its operations change too often"

    def _replay(
        self, optimizer: Any, options: StepOptions, replay: Replay, states: list[Any], has_closure: bool
    ) -> Outcome | None:
        """Takes the step, or returns None and changes nothing if it is not the one that was recorded."""
        with Uninterrupted():
            rehearsal = Rehearsal(optimizer, len(optimizer.state) > len(states) - states.count(None))
            if outcome := replay.rehearse(rehearsal, states, self.keeper, has_closure):
                self._apply(optimizer, options, replay, rehearsal, outcome, states)
        return outcome

    def _apply(
        self, optimizer: Any, options: StepOptions, replay: Replay, rehearsal: Rehearsal, outcome: Outcome, states: Any
    ) -> None:
        """Runs the kernels of a step that has been rehearsed. Unless they write, the rehearsal is taken back."""
        keeper, groups, plan = self.keeper, optimizer.param_groups, None
        try:
            live = replay.with_new_state(outcome, states, keeper) if replay.makes_state else optimizer.state
            plan = plan_kinds(replay.params, replay.kind_numbers, outcome.kinds, live, keeper.counters, options.passes)
            if plan.flagged_count:
                _check_suits(plan, groups)
            result = run_step(plan, options, groups, live, keeper.counters, copies=self.copies)
        except BaseException as error:
            if plan and plan.has_written:
                raise
            rehearsal.undo()
            # The class may do without what is missing, such as a kernel or the shapes of flattened parameters.
            if isinstance(error, Exception) and options.nonfinite != "raise":
                raise Unrecordable(str(error)) from error
            raise
        keeper.has_encoded |= keeper.is_active and plan.has_written
        if options.may_skip and is_set(result.statistics.skips()):  # the class counts in Python, so the host must know
            rehearsal.undo()
        else:
            if live is not optimizer.state:
                for param, state in live.items():
                    if state:
                        optimizer.state.setdefault(param, {}).update(state)
                states = list(map(optimizer.state.get, replay.params))
            replay.store_numbers(outcome, states, optimizer.state, keeper)
            if records.listeners:
                records.report(plan, optimizer)
        optimizer._step_result = result

    def _step_as_class(
        self, optimizer: Any, options: StepOptions, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs the class's own step, unless the options say to skip it."""
        if self.copies:
            self.copies.begin()
        if options is PLAIN:
            return self._call_class(optimizer, *args, **kwargs)
        if not callable(closure := args[0] if args else kwargs.get("closure")):
            return self._call_class(optimizer, *args, **kwargs) if prepare_gradients(optimizer, options) else None

        def step(given: Any) -> Any:
            others = {name: value for name, value in kwargs.items() if name != "closure"}
            return self._call_class(optimizer, given, *args[1:], **others)

        return step_with_closure(step, closure, optimizer, options, self.begins_with_closure(optimizer))

    def _call_class(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.keeper.is_active and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{type(optimizer).__name__} steps by itself, without precision and state_bits: {self.reason}",
                stacklevel=2,
            )
        self.keeper.decode(optimizer.state)
        result = step_without_hooks(optimizer.original)(optimizer, *args, **kwargs)
        self.steps, self._steps_as_class = self.steps + 1, self._steps_as_class + 1
        if self.on_giving_up and self._steps_as_class == _STEPS_BEFORE_GIVING_UP:
            self.on_giving_up(optimizer, str(self.reason))
        for listener in records.listeners:
            count = sum(param.grad is not None for param in params_of(optimizer.param_groups))
            listener(records.Record(optimizer, count, 0, True))
        return result


def _check_attributes(optimizer: Any) -> None:
    attributes = vars(optimizer)
    if not (isinstance(attributes.get("state"), dict) and isinstance(attributes.get("param_groups"), list)):
        raise Unrecordable("it keeps its state or its groups in another object")


def _check_suits(plan: Plan, groups: Any) -> None:
    """Raises for tensors that the graphs would not treat as the class does, or not as fast."""
    for entry in plan.flagged():
        # State that has yet to be encoded, as after loading, stands for both its codes and its grids.
        is_unencoded = any(first is second is not None for first, second in pairwise(entry.state))
        if entry.reasons & _UNSUITED & ~(Reason.OVERLAP * is_unencoded):
            cause = (
                "shares memory with another tensor" if entry.reasons & Reason.OVERLAP else "is out of a kernel's reach"
            )
            raise Unrecordable(f"{name_of(entry.param, groups, entry.group)}, its gradient or its state {cause}")
