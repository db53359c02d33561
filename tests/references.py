"""An adapter that makes another package's optimizer a yardstick in any dtype."""

from collections import Counter

import torch

from benchmarks.references import in_training, reference


class Adapter:
    """Runs a reference on copies, in at least float32, and rounds what it stores as our parameters are.

    In 16 bits the references have faults of their own. Some also overwrite gradients, or fail on an empty tensor.
    """

    def __init__(self, name, groups, **options):
        groups = list(groups)
        groups = groups if isinstance(groups[0], dict) else [{"params": groups}]
        self.name, self.copies, self.steps = name, {}, Counter()
        for param in (param for group in groups for param in group["params"] if param.numel()):
            self.copies[param] = param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)
        groups = [group | {"params": [self.copies[p] for p in group["params"] if p.numel()]} for group in groups]
        self.inner = in_training(reference(name)(groups, **options))
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        for param, copy in self.copies.items():
            copy.grad = None if param.grad is None else param.grad.to(copy.dtype, copy=True)
        self._step_each() if self.name == "AdEMAMix" else self.inner.step()
        for param, copy in self.copies.items():
            copy.copy_(param.copy_(copy))
            for key, value in self.inner.state.get(copy, {}).items():
                if key not in ("step", "row_var", "col_var", "kahan_comp", "eps_sq"):
                    value.copy_(value.to(param.dtype))

    def _step_each(self):
        """bitsandbytes' AdEMAMix counts each parameter's steps, but its plain reference counts a group's."""
        self.inner.param_groups = []
        for group in self.param_groups:
            for copy in (copy for copy in group["params"] if copy.grad is not None):
                self.inner.param_groups.append(group | {"params": [copy], "step": self.steps[copy]})
                self.steps[copy] += 1
        self.inner.step()

    @property
    def state(self):
        return {param: self._as_ours(self.inner.state.get(copy, {}), param) for param, copy in self.copies.items()}

    def _as_ours(self, state, param):
        state = {key: value for key, value in state.items() if key not in ("kahan_comp", "eps_sq")}
        if "m1_m2" in state:
            state["m1"], state["m2"] = state.pop("m1_m2")
        for key, value in state.items():
            if key in ("s", "p0"):
                value = value.expand(param.numel()).reshape(param.shape)
            is_wide = key in ("row_var", "col_var")
            state[key] = (
                torch.as_tensor(value).float() if key == "step" else value if is_wide else value.to(param.dtype)
            )
        return state
