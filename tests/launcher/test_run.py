"""`python -m fusestep run script.py` beside `python script.py`. Scripts that need no torch start in milliseconds."""

import os
import re
import subprocess
import sys

import pytest

RUN = ["-m", "fusestep", "run"]


def python(folder, *args, path=None, **options):
    entries = [path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in entries if entry)}
    env.pop("OMP_NUM_THREADS", None)
    return subprocess.run([sys.executable, *args], cwd=folder, env=env, capture_output=True, text=True, **options)


def assert_as_python(folder, *args, options=(), **more):
    """Returns the output and the report's lines."""
    plain, ours = (python(folder, *options, *run, *args, **more) for run in ([], RUN))
    report = r"(?m)^fusestep.*\n"
    assert (ours.returncode, ours.stdout, re.sub(report, "", ours.stderr)) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )
    return ours.stdout, [line.strip() for line in re.findall(report, ours.stderr)]


SURROUNDINGS = """
import sys
print(__name__, __file__, __spec__ and __spec__.name, sorted(globals()), sys.argv, sys.path, sys.flags, sys.warnoptions)
print(sys.stdout.write_through, sys._getframe().f_back is None, "torch" in sys.modules)
"""
SCRIPTS = {
    "surroundings": SURROUNDINGS,
    "exit code": "raise SystemExit(3)",
    "traceback": "def fail(): raise KeyError(1)\nfail()",
    "interrupt": "raise KeyboardInterrupt",
    "pickle at exit": "import atexit, pickle\nclass Own: pass\natexit.register(lambda: print(pickle.dumps(Own())))",
    "closed stdout": "import sys\nwith open('log', 'w') as sys.stdout: print(1)",
    "closed stderr": "import sys\nsys.stderr.close()",
    "redirected stderr": "import sys\nsys.stderr = sys.stdout",
    "standard input": "print(input())",
    "fork": "import os\nif os.fork(): os.wait()",
    "late thread": "import threading\nthreading.Timer(0.05, lambda: print(__name__)).start()",
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.unix] * (name == "fork")) for name in SCRIPTS])
def test_a_script_does_what_it_does_under_python(name, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPTS[name])
    _, report = assert_as_python(tmp_path, "train.py", "--help", "--", "-m", input="typed")
    assert report == ["fusestep: the script did not import torch"] * (name != "closed stderr")


CTRL_C = """
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    os.kill(0, signal.CTRL_C_EVENT if os.name == "nt" else signal.SIGINT)  # to every process, as the key does
    for _ in range(600):
        time.sleep(0.1)
except KeyboardInterrupt:
    time.sleep(0.5)  # longer than `subprocess` waits for an interrupted child
    print("saved")
"""


def test_a_script_that_catches_ctrl_c_decides_how_it_ends(tmp_path):
    (tmp_path / "train.py").write_text(CTRL_C)
    apart = {"creationflags": subprocess.CREATE_NO_WINDOW} if os.name == "nt" else {"start_new_session": True}
    result = python(tmp_path, *RUN, "train.py", **apart)  # with a console or a session of its own
    assert (result.returncode, result.stdout) == (0, "saved\n")
    assert result.stderr == "fusestep: the script did not import torch\n"


@pytest.mark.parametrize("script", [["-m", "folder.train"], ["folder"], ["./folder/train.py"]], ids=" ".join)
@pytest.mark.parametrize("options", [[], ["-uO", "-W", "error"]], ids=" ".join)
def test_other_ways_to_name_a_script_and_the_interpreters_options(script, options, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "folder" / name).write_text(SURROUNDINGS)
    assert assert_as_python(tmp_path, *script, "run", options=options)[0].startswith("__main__")


@pytest.mark.parametrize("spelling", [["-Om", "fusestep"], ["-Omfusestep"], ["-O", "-mfusestep"]], ids=" ".join)
def test_options_that_are_joined_to_the_m(spelling, tmp_path):
    (tmp_path / "train.py").write_text("print(__debug__)")
    assert python(tmp_path, *spelling, "run", "train.py").stdout == "False\n"


@pytest.mark.parametrize("has_own", [False, True])
def test_the_script_and_its_child_get_the_environments_sitecustomize(has_own, tmp_path):
    (tmp_path / "site").mkdir()
    if has_own:
        (tmp_path / "site/sitecustomize.py").write_text("")
    (tmp_path / "train.py").write_text("""
import subprocess, sys
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"])
import sitecustomize
print(sitecustomize.__file__)
""")
    output, _ = assert_as_python(tmp_path, "train.py", path=tmp_path / "site")
    assert output.count(str(tmp_path / "site")) == 2 * has_own


def test_a_script_that_is_not_there(tmp_path):
    result = python(tmp_path, *RUN, "nonesuch.py")
    assert result.returncode == 2
    assert "error: there is no file nonesuch.py" in result.stderr


def test_a_process_that_cannot_be_patched_still_runs(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("")
    (tmp_path / "train.py").write_text("import torch; print('done')")
    output, (line,) = assert_as_python(tmp_path, "train.py")
    assert output == "done\n"
    assert line.startswith("fusestep: this process was not patched: ")


def test_an_import_hook_without_find_spec_is_passed_over(tmp_path):
    (tmp_path / "torch.py").write_text("")
    (tmp_path / "train.py").write_text("""
import sys
sys.meta_path.insert(1, type("Old", (), {"find_module": lambda *_: None})())
import torch
print("done")
""")
    assert assert_as_python(tmp_path, "train.py")[0] == "done\n"


TRAINING = """
import os
os.environ["OMP_NUM_THREADS"] = "1"
import torch

class Signed(torch.optim.Optimizer):
    def step(self):
        pass

def work(rank):
    param = torch.ones(2, requires_grad=True)
    param.sum().backward()
    torch.optim.SGD([param]).step()

if __name__ == "__main__":
    print(torch.get_num_threads())
    params = [torch.ones(2, requires_grad=True), torch.ones(4)[::2].requires_grad_(), torch.ones(2, requires_grad=True)]
    optimizers = torch.optim.Adam(params[:2]), Signed(params[2:], {}), torch.optim.RMSprop(params[1:2])
    for _ in range(5):
        sum(params).sum().backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        for optimizer in optimizers:
            optimizer.step()
    torch.multiprocessing.spawn(work)
"""


def test_training_is_patched_in_workers_too_and_the_report_names_what_was_not(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    result = python(tmp_path, *RUN, "train.py")
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr
    assert re.sub(r"process \d+", "process N", result.stderr).splitlines() == [
        "fusestep (process N): torch.optim.sgd.SGD: 1 step, 1 of 1 tensor update on kernels",
        "fusestep: torch.optim.adam.Adam: 5 steps, 5 of 10 tensor updates on kernels",
        "fusestep: __main__.Signed took no kernels in 5 steps: its own step is as fast, on so few tensors",
        "fusestep: torch.optim.rmsprop.RMSprop took no kernels in 5 steps: fusestep.explain(optimizer) says why",
        "fusestep: clipping: 5 calls, 15 of 15 gradients on kernels",
    ]


WITH_OPTIONS = """
import sys, torch
param = torch.ones(5000, dtype=torch.bfloat16, requires_grad=True)
optimizer = torch.optim.AdamW([param], fused=False)
for value in (1.0, float("nan")):
    param.grad = torch.full_like(param, value)
    optimizer.step()
state = optimizer.state[param]
print(sys.argv[1:], int(state["step"]), state["exp_avg"].nbytes // 5000, "remainder" in state, end=" ")
print("offload: True" in repr(optimizer))
"""


def test_step_options_come_before_the_script_and_reach_its_optimizers(tmp_path):
    (tmp_path / "train.py").write_text(WITH_OPTIONS)
    options = "--state-bits", "8", "--precision=full", "-m", "--nonfinite", "skip", "--offload"
    result = python(tmp_path, *RUN, *options, "train", "--precision", "bf16")
    assert result.stdout == "['--precision', 'bf16'] 1 1 True True\n", result.stderr
    assert result.stderr == "fusestep: torch.optim.adamw.AdamW: 1 step, 1 of 1 tensor update on kernels\n"
    refused = python(tmp_path, *RUN, "--state-bits", "4", "train.py")
    assert refused.returncode == 2 and re.search("--state-bits: invalid choice: '?4", refused.stderr)


OWN = """
import fusestep, torch
print(torch.nn.utils.clip_grad_norm_.__module__)
params = [torch.ones(2, requires_grad=True) for _ in range(2)]
early, closing = fusestep.optim.SGD(params), fusestep.optim.Lion(params)
clipping = fusestep.optim.Adam(params, max_grad_norm=1.0)
scheduler = torch.optim.lr_scheduler.StepLR(early, 1)
kept = params[0].detach()

def closure():
    closing.zero_grad(set_to_none=False)
    sum(params).sum().backward()
    fusestep.clip_grad_value_(params[0], 0.5)
    return 7

for _ in range(2):
    with fusestep.step_in_backward(early):
        sum(params).sum().backward()
        early.step()
    print(closing.step(closure), closing.step(closure=closure))
    clipping.step()
"""


def test_a_script_that_uses_fusestep_itself_has_each_step_counted_once(tmp_path):
    (tmp_path / "train.py").write_text(OWN)
    result = python(tmp_path, *RUN, "train.py")
    assert result.stdout == "fusestep._ops.clipping\n7 7\n7 7\n", result.stderr
    assert re.sub(r"fusestep: (fusestep[.\w]*\.)?", "", result.stderr).splitlines() == [
        "SGD: 2 steps, 4 of 4 tensor updates on kernels",
        "Lion: 4 steps, 8 of 8 tensor updates on kernels",
        "Adam: 2 steps, 4 of 4 tensor updates on kernels",
        "clipping: 6 calls, 8 of 8 gradients on kernels",
    ]


MUON = """
import torch

params = [torch.ones(4, 6, requires_grad=True), torch.ones(4, 12)[:, ::2].requires_grad_()]
optimizer = torch.optim.Muon(params)
for _ in range(3):
    sum(params).sum().backward()
    optimizer.step()
"""


def test_a_matrix_counts_once_though_it_takes_two_passes(tmp_path):
    (tmp_path / "train.py").write_text(MUON)
    assert re.search(r"Muon: 3 steps, 3 of 6 tensor updates", python(tmp_path, *RUN, "train.py").stderr)


def test_a_script_that_steps_nothing(tmp_path):
    (tmp_path / "train.py").write_text("import torch")
    assert python(tmp_path, *RUN, "train.py").stderr == "fusestep: no optimizer was stepped in this process\n"
