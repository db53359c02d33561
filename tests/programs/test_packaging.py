"""The source distribution, and what building or importing says when something is missing."""

import email
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import fusestep

ROOT = Path(__file__).parents[2]
FOLDERS = ".ci", "benchmarks", "docs", "examples", "src", "tests"
BUILT = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "*.pyd")
FREE_THREADED = "fusestep does not run on a free-threaded Python: use a standard build, which has the GIL."


def python(folder, *args):
    return subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, encoding="utf-8")


def test_the_source_distribution_has_the_whole_project(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=BUILT)
    for pattern in ("*.md", "*.py", "*.toml", "*.yml", "MANIFEST.in", "Makefile"):
        for path in ROOT.glob(pattern):
            shutil.copy(path, tmp_path)
    expected = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}

    result = python(tmp_path, "-c", "from setuptools.build_meta import build_sdist; build_sdist('dist')")
    assert result.returncode == 0, result.stderr
    name = f"fusestep-{fusestep.__version__}"
    with tarfile.open(tmp_path / "dist" / f"{name}.tar.gz") as archive:
        assert not expected - {path.removeprefix(f"{name}/") for path in archive.getnames()}
        metadata = email.message_from_bytes(archive.extractfile(f"{name}/PKG-INFO").read())
    assert "Typing :: Typed" in metadata.get_all("Classifier")
    assert metadata["Description-Content-Type"] == "text/markdown"


def test_the_changelogs_newest_release_is_this_version():
    headings = [line for line in (ROOT / "CHANGELOG.md").read_text("utf-8").splitlines() if line.startswith("## ")]
    assert headings[headings[0] == "## Unreleased"] == f"## {fusestep.__version__}"


def build_error():
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(ROOT / "setup.py"))
    return caught.value.code


@pytest.mark.unix  # on Windows, setuptools looks for the compiler
def test_building_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc -pthread")
    assert build_error().startswith("Building fusestep needs a C compiler, and `no-such-cc` was not found")


@pytest.mark.unix
def test_building_without_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert build_error().startswith("Building fusestep needs Python.h")


def test_building_on_a_free_threaded_python(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    assert build_error() == FREE_THREADED


@pytest.mark.parametrize(
    ("cause", "sentence"),
    [
        ("import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", FREE_THREADED),
        ("import sys; sys.modules['llvmlite'] = None", "llvmlite, which is missing: run `pip install llvmlite`."),
        ("", "fusestep's C extension is not built: run `pip install -e .` in the clone."),
    ],
    ids=["free-threaded", "no llvmlite", "not built"],
)
def test_importing_says_what_is_missing(cause, sentence, tmp_path):
    shutil.copytree(ROOT / "src/fusestep", tmp_path / "fusestep", ignore=BUILT)
    error = python(tmp_path, "-c", f"{cause}\nimport fusestep").stderr
    assert error.splitlines()[-1].endswith(sentence)
    assert error.count("Traceback") == 1


def test_where_the_extension_cannot_be_loaded_a_script_under_run_trains_unpatched(tmp_path):
    shutil.copytree(ROOT / "src/fusestep", tmp_path / "fusestep", ignore=BUILT)
    (tmp_path / f"fusestep/_native/_C{EXTENSION_SUFFIXES[-1]}").write_text("for another system")
    (tmp_path / "train.py").write_text("""
import torch
param = torch.ones(1, requires_grad=True)
param.sum().backward()
torch.optim.SGD([param], lr=0.25).step()
print(param.item())
""")
    result = python(tmp_path, "-m", "fusestep", "run", "train.py")
    assert (result.returncode, result.stdout) == (0, "0.75\n")
    (line,) = result.stderr.splitlines()
    assert line.startswith("fusestep: this process was not patched") and "C extension cannot be loaded" in line
