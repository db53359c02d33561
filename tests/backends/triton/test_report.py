"""The part of `python -m fusestep` that is for GPUs."""

import pytest
import torch

import fusestep
from fusestep._integrations import gpu_report
from fusestep._native import devices

DEVICE = devices.device_at(1)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(gpu_report, "WORKLOADS", {"tiny": [(3,)]})


def test_the_users_report(brief, capsys):
    assert gpu_report.report(DEVICE), capsys.readouterr().out
    output = capsys.readouterr().out
    assert output.count("agrees") == len(gpu_report.CASES) + 3  # get_norms, and offload in two ways
    assert output.count("by gpu kernel\n") == len(gpu_report.CASES), output
    assert output.count("x as fast") == 2


def test_the_users_report_goes_on_after_a_disagreement_and_an_error(brief, monkeypatch, capsys):
    cases = [gpu_report.Case("SGD", momentum=0.9), gpu_report.Case("Adagrad", lr=-1), gpu_report.Case("AdamW")]
    monkeypatch.setattr(gpu_report, "CASES", cases)
    monkeypatch.setattr(torch.optim, "SGD", lambda params, lr, momentum: fusestep.optim.SGD(params, lr, 0.89))
    assert not gpu_report.report(DEVICE)
    lines = capsys.readouterr().out.splitlines()[3:6]
    assert [word in line for word, line in zip(["DIFFERS", "FAILED with", "agrees"], lines, strict=True)] == [True] * 3


@pytest.mark.hardware
def test_the_users_report_notices_weights_that_do_not_return(brief, monkeypatch, capsys):
    monkeypatch.setattr(gpu_report, "CASES", [gpu_report.Case("AdamW")])
    monkeypatch.setattr("fusestep._runtime.offload.copies.Copies._send_back", lambda *_: None)
    assert not gpu_report.report(DEVICE)
    assert capsys.readouterr().out.count("DIFFERS") == 2
