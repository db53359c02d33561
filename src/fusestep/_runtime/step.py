"""One step, from its plan to the last write. Whatever can be refused, skipped or fail to compile comes first.

Its program has two halves. The stages that update are compiled only once those that measure have run, since the norm
decides whether the step is taken, whether it makes state, and which passes its kernels need.
"""

from functools import partial

import torch
from torch import Tensor

from fusestep._backends.dtypes import NORM_DTYPES
from fusestep._backends.llvm import program as on_host
from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.passes.scaling import Pass, Statistics, largest_norm_for_one_factor, reciprocal
from fusestep._native import Entry, Number, Path, Plan, Reason, devices
from fusestep._runtime import execution, group_state, pytorch_step, sparse
from fusestep._runtime.device_support import has_gpu_kernels, is_captured
from fusestep._runtime.distributed import sharding
from fusestep._runtime.groups import Groups
from fusestep._runtime.measuring import NO_RESULT, StepResult, is_set, norm_stages, result_of
from fusestep._runtime.norms import CPU, Norm, make, shared_path
from fusestep._runtime.offload.copies import Copies
from fusestep._runtime.options import PLAIN, StepOptions
from fusestep._runtime.planning import plan_alone
from fusestep._runtime.program import Arguments, Stage, likeness_of, run_program
from fusestep._runtime.routing import Route, route
from fusestep._runtime.state.allocation import ensure_state, unpack_foreign_loads
from fusestep._runtime.state.store import Counters, States
from fusestep._runtime.tensor_list import SCALE, TensorList
from fusestep._runtime.validation import validate
from fusestep._torch_internals.tensors import default_process_group


def step(
    plan: Plan,
    options: StepOptions,
    groups: Groups,
    states: States,
    counters: Counters,
    rule: Rule | None = None,
    copies: Copies | None = None,
) -> StepResult:
    """Validates, measures and updates the entries of a plan. New state goes into `states` and `counters`.

    With the `rule`, the plan is the whole of a step, and the state in the groups advances too. With `copies`, its
    tensors are still on their way from a device.
    """
    ranks = None if default_process_group() is None else sharding.localize(plan, options, groups, rule)
    group_rule = rule if rule and rule.group_slots else None
    result, passes, order = NO_RESULT, options.passes, options.measured_order
    last: list[Stage] = [Stage(partial(ranks.bump_versions, plan))] if ranks else []  # they follow the update

    # Usually there is nothing to decide between the stages, and C gets them all at once. An unusual norm stops it.
    if plan.is_on_host and (known := options.statistics) and not (ranks or copies or last):
        after = partial(group_state.after_step, group_rule, groups) if group_rule else None
        norm = on_host.run(plan, passes, known if passes else (), order, options.largest_norm, after)
        if plan.has_written:
            measured = None if norm is None else make(Norm, (norm, NORM_DTYPES[plan.gradient_dtypes], CPU, None, None))
            usual: StepResult = make(StepResult, (known, measured))
            return usual

    # Validate.
    if group_rule:
        group_state.prepare(group_rule, groups)
    if plan.flagged_count:  # C vouches for all other entries
        if copies:  # first state may be a copy of the weights
            copies.wait()
        unpack_foreign_loads(plan, groups, states, counters)
        validate(plan, groups)
        if options.measures and not options.passes & Pass.STORE_UNSCALED:  # unscaling needs them uncoalesced
            sparse.coalesce_once(plan)

    # Measure, and decide.
    if options is not PLAIN:
        gradients = copies.with_device_gradients(plan) if copies else plan
        measured = run_program(gradients, norm_stages(gradients, order, ranks))
        result = result_of(measured, gradients, options, groups, for_host=bool(copies or plan.devices & devices.HOST))
        if options.may_skip:
            if _device_can_skip(plan, groups, result.statistics):
                passes |= Pass.SKIP
            # A skipped step must not leave state behind, so the few steps that make state wait for the flag.
            if (not passes & Pass.SKIP or _makes_state(plan)) and is_set(result.statistics.skips()):
                if not (ranks and ranks.has_gpu_collectives):
                    return result
                # Ranks that do not wait go on to the collectives. So does this one, and it keeps nothing.
                passes = passes & ~Pass.STORE_UNSCALED | Pass.SKIP
                states, counters = {param: dict(state) for param, state in states.items()}, dict(counters)
        if passes & Pass.CLIP and _factor_may_be_tiny(result.statistics):
            passes |= Pass.SPLIT_FACTOR

    # Make state, compile and update.
    shared = result.statistics if passes else ()
    with ensure_state(plan, groups, states, counters) as first_steps:
        _load_second_step(first_steps, plan, passes, shared)
        # A GPU's kernel that fails its check hands its entries back later than this.
        if passes & Pass.STORE_UNSCALED and (plan.flagged_count or plan.matrix_count or plan.devices > devices.HOST):
            last.append(Stage(partial(_unscale_other_gradients, plan, groups, result.statistics, passes)))
        if group_rule:
            last.append(Stage(partial(group_state.advance, group_rule, groups, plan, result.statistics.skips())))
        parts = list(copies.parts_of(plan, Arguments(passes, shared, groups))) if copies else ()
        execution.run(plan, passes, shared, groups, then=last, parts=parts)
    return result


def _device_can_skip(plan: Plan, groups: Groups, statistics: Statistics) -> bool:
    """Returns whether the flag is on a device whose kernels or fused operations obey it, so the host need not wait.

    Without them, skipping on the device is slower than waiting for the flag. So that is done only for the odd
    tensor beside kernels, and while a CUDA graph is captured.
    """
    if not (isinstance(statistics.probe, Tensor) or isinstance(statistics.found_inf, Tensor)):
        return False
    alike = {likeness_of(entry): entry for entry in plan.flagged()}.values()
    others = (entry for entry in alike if not pytorch_step.takes(entry, groups[entry.group], Pass.SKIP))
    return not plan.devices & devices.HOST and all(
        is_captured(param) or (entry.path is Path.KERNEL and has_gpu_kernels(param) and not grad.is_sparse)
        for entry in others
        for param, grad in [entry.tensors[:2]]
    )


def _makes_state(plan: Plan) -> bool:
    return any(entry.reasons & Reason.MISSING for entry in plan.flagged())


def _factor_may_be_tiny(statistics: Statistics) -> bool:
    """Returns whether the clipping factor could underflow. A needless True only costs a multiplication."""
    norm, scale = statistics.norm, statistics.norm_scale
    if isinstance(norm, float) and isinstance(scale, float):
        return norm > largest_norm_for_one_factor(statistics.max_norm, scale)
    return has_gpu_kernels(norm if isinstance(norm, Tensor) else scale)


def _load_second_step(first_steps: list[Entry], plan: Plan, passes: int, shared: tuple[Number, ...]) -> None:
    """Loads the GPU kernels that will follow first steps. A driver may refuse to while a CUDA graph is captured."""
    if first_steps and plan.devices > devices.HOST:
        entries = plan.entries()
        samples = {(e.graph, *(x.dtype for x in entries[e.position].tensors), e.param.device): e for e in first_steps}
        for entry in samples.values():
            execution.compile_plan(plan_alone(entry, entries[entry.position].tensors), Arguments(passes, shared))


def _unscale_other_gradients(plan: Plan, groups: Groups, statistics: Statistics, passes: int) -> None:
    """Divides them by the loss scale, each element once: off the kernels they may be shared, expanded or sparse."""
    # PyTorch's fused step has unscaled those that it would also skip, unless it was given clipped copies.
    routes = route(plan, Arguments(passes | Pass.SKIP, statistics, () if passes & Pass.CLIP else groups))
    entries = [entry for way, taken in routes.items() if way is not Route.PYTORCH for entry in taken]
    if entries:
        factor = reciprocal(statistics.scale)
        if passes & Pass.SKIP:
            factor = torch.where(statistics.skips(), 1.0, factor)
        TensorList.of([entry.grad for entry in entries], SCALE, shared_path(entries)).rewrite(factor)
