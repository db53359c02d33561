"""The commands that a user runs."""

import math
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ranks import loopback

from fusestep import __main__ as self_check
from fusestep import optim

ROOT = Path(__file__).parents[2]


def python(*args, env=None):
    return subprocess.run([sys.executable, *map(str, args)], cwd=ROOT, env=env, capture_output=True, encoding="utf-8")


def test_self_check():
    result = python("-m", "fusestep")
    assert result.returncode == 0, result.stderr
    assert len(re.findall("agrees .* 6 of 6 parameters take kernels", result.stdout)) == 4


def test_self_check_fails_on_a_wrong_optimizer(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fusestep"])
    monkeypatch.setattr(optim, "SGD", lambda params, lr, momentum: torch.optim.SGD(params, lr, momentum * 0.99))
    assert self_check.main() == 1
    assert re.search("SGD +DIFFERS", capsys.readouterr().out)


REFUSE_TO_LOAD = """
class Library(ctypes.CDLL):
    def __init__(self, name, *args, **options):
        if "llvmlite" in str(name):
            raise OSError("a library that it needs is missing")
        super().__init__(name, *args, **options)
ctypes.CDLL = Library
"""
HIDE_A_FUNCTION = """
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: find(library, name.replace("torch_parallel_for", "no_such_function"))
"""
REFUSE_EXECUTABLE_MEMORY = """
PR_SET_MDWE = 65  # what systemd's MemoryDenyWriteExecute sets
if ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0):
    exit("cannot sabotage")
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prctl")


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        pytest.param("del torch._C.DispatchKeySet.raw_repr", "raw_repr", id="a tensor's fields"),
        pytest.param(HIDE_A_FUNCTION, "no_such_function", id="PyTorch's functions"),
        pytest.param(REFUSE_TO_LOAD, "llvmlite", id="LLVM's library"),
        pytest.param(REFUSE_EXECUTABLE_MEMORY, "LLVM fails", id="executable memory", marks=on_linux),
    ],
)
def test_without_what_kernels_need_it_warns_once_and_uses_operations(sabotage, cause):
    result = python("-c", f"import ctypes, torch\n{sabotage}\nfrom fusestep.__main__ import main\nexit(main())")
    if result.stderr == "cannot sabotage\n":
        pytest.skip("Linux refuses executable memory on request only from version 6.3 on")
    assert result.returncode == 0, result.stderr
    (warning,) = re.findall("Warning: fusestep.*", result.stderr)
    assert "will use PyTorch operations" in warning and cause in warning
    assert len(re.findall("agrees .* 0 of 6 parameters take kernels", result.stdout)) == 4


def test_the_demo_learns_alike_with_both(tmp_path):
    plot = tmp_path / "plot.png"
    result = python("examples/train_gpt.py", "--steps", 20, "--text", ROOT / "examples/gpt.py", "--plot", plot)
    assert result.returncode == 0, result.stderr
    theirs, ours = map(float, re.search(r"^loss +(\S+) +(\S+)", result.stdout, re.MULTILINE).groups())
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 4.5  # guessing gives 5.5
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_demo_learns_more_in_a_step_with_muon(tmp_path):
    result = python("examples/train_gpt.py", "--optimizer", "muon", "--steps", 40, "--plot", tmp_path / "plot.png")
    assert result.returncode == 0, result.stderr
    adamw, muon = map(float, re.search(r"^loss +(\S+) +(\S+)", result.stdout, re.MULTILINE).groups())
    assert muon < adamw < 4


def on_two_ranks(*args):
    """Returns the first rank's result."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback()}
    if os.name != "nt":
        options = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
        return python("-m", "torch.distributed.run", *options, *args, env=env)
    # torchrun's store needs libuv, which PyTorch for Windows is built without.
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: python(*args, env=env | {"RANK": rank, "LOCAL_RANK": rank}), "01")
    assert second.returncode == 0, second.stderr
    return first


def test_the_sharded_demo_learns_alike_with_both():
    result = on_two_ranks("examples/train_gpt_sharded.py", "--steps", 10)
    assert result.returncode == 0, result.stderr
    theirs, ours = map(float, re.search(r"^loss +(\S+) +(\S+)", result.stdout, re.MULTILINE).groups())
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 5


def test_in_bfloat16_the_default_keeps_up_with_float32(tmp_path):
    result = python("examples/train_16_bit.py", "--steps", 12, "--seeds", 1, "--plot", tmp_path / "plot.png")
    assert result.returncode == 0, result.stderr
    single, plain, default = map(float, re.findall(r"\d\.\d{4}$", result.stdout, re.MULTILINE))
    assert abs(default - single) < (plain - single) / 2


def test_the_demo_trains_in_bfloat16_on_kernels(tmp_path):
    result = python("examples/train_gpt.py", "--dtype", "bfloat16", "--steps", 20, "--plot", tmp_path / "plot.png")
    assert result.returncode == 0, result.stderr
    assert re.search(r"(\d+) of \1 parameters take kernels", result.stdout)
    assert float(re.search(r"^loss +\S+ +(\S+)", result.stdout, re.MULTILINE)[1]) < 4.5


def test_the_recommender_learns_alike_with_one_optimizer_and_with_two():
    result = python("examples/train_recommender.py", "--steps", 60, "--tables", 3, "--rows", 1000, "--batch", 256)
    assert result.returncode == 0, result.stderr
    theirs, ours = map(float, re.findall(r" (0\.\d{4}) ", result.stdout))
    assert ours == pytest.approx(theirs, abs=0.01)
    assert ours < 0.6  # guessing gives 0.69


def test_small_state_follows_float32(tmp_path):
    result = python("examples/train_small_state.py", "--steps", 5, "--seeds", 1, "--plot", tmp_path / "plot.png")
    assert result.returncode == 0, result.stderr
    wide, half, byte = map(float, re.findall(r"\d\.\d{4}$", result.stdout, re.MULTILINE))
    assert max(abs(half - wide), abs(byte - wide)) < 0.01 * (math.log(256) - wide)
