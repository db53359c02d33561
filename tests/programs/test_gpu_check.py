"""The programs that are for a GPU, as far as they can be tried without one."""

import argparse

import gpu_check
import pytest
import torch
from gpu_check import Stage

from benchmarks import gpu, offload
from benchmarks.tables import TABLES


def test_a_stage_that_fails_or_hangs_hides_no_other(tmp_path):
    report = tmp_path / "report.md"
    stages = [
        Stage("crashes", 60, ["-c", "import os; print('last words'); os._exit(3)"]),
        Stage("hangs", 0.2, ["-c", "import time; time.sleep(600)"]),
        Stage("reads", 60, ["-c", f"print('so far:', open({str(report)!r}).read().count('##'))"]),
    ]
    assert not gpu_check.run_all(stages, report)
    text = report.read_text()
    assert "last words" in text
    assert "so far: 3" in text
    assert text.endswith("- crashes: FAILED with status 3\n- hangs: ran out of time\n- reads: passed\n")
    assert gpu_check.run_all(stages[2:], report)
    assert not gpu_check.run_all(stages[2:], report, seconds=0)


def test_a_failed_test_is_reported_even_if_pytest_never_ends(tmp_path):
    (file := tmp_path / "test_it.py").write_text("import os\ndef test_1(): assert 6 == 7\ndef test_2(): os._exit(3)")
    arguments = [word for word in gpu_check.tests() if word != "--gpu"]
    assert not gpu_check.run_all([Stage("crashes", 600, [*arguments, str(file)])], report := tmp_path / "report.md")
    assert "assert 6 == 7" in report.read_text()


def test_the_stages_name_files_and_tables_that_exist():
    for stage in gpu_check.stages(workers=2):
        assert all((gpu_check.ROOT / word).is_file() for word in stage.arguments if word.startswith("tests/"))
        assert all(word in TABLES for word in stage.arguments if word.startswith("gpu_"))


@pytest.mark.parametrize("table", [gpu.gpu_step, gpu.gpu_loop, gpu.gpu_clip, offload.gpu_offload])
def test_the_gpus_tables_on_the_cpu(table, monkeypatch):
    monkeypatch.setattr(gpu, "DEVICE", "cpu")
    rows = table(argparse.Namespace(workloads=["policy"], optimizers=["AdamW"], dtype=torch.float32, seconds=0))
    assert len(next(rows)) == len(next(rows))
