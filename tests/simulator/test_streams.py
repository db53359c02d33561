"""Work runs as late as CUDA allows, so a program that forgets to wait, or frees too early, goes wrong."""

import pytest
import torch

from simulator import native

with_and_without = pytest.mark.parametrize("is_careful", [True, False], ids=["careful", "careless"])


def idle(tensor):
    torch.cuda.synchronize()
    return tensor


@with_and_without
@pytest.mark.parametrize("is_default_first", [True, False])
def test_a_stream_overtakes_one_that_it_has_not_waited_for(is_default_first, is_careful):
    values, streams = idle(torch.zeros(3)), [torch.cuda.current_stream(), torch.cuda.Stream()]
    producer, consumer = streams if is_default_first else reversed(streams)
    with torch.cuda.stream(producer):
        values.add_(1)
    if is_careful:
        consumer.wait_stream(producer)
    with torch.cuda.stream(consumer):
        doubled = values * 2
    assert idle(doubled).tolist() == [2 * is_careful] * 3


def test_an_event_covers_only_the_work_before_it():
    seen, values = torch.zeros(2, device="cpu").pin_memory(), torch.ones(2)
    seen[:1].copy_(values[:1], non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    seen[1:].copy_(values[1:], non_blocking=True)
    assert not event.query()
    event.synchronize()
    assert event.query()
    assert seen.tolist() == [1, 0]
    while not torch.cuda.current_stream().query():
        pass
    assert seen.tolist() == [1, 1]


@with_and_without
def test_the_host_must_wait_for_a_download(is_careful):
    host = torch.ones(3).to("cpu", non_blocking=True)
    if is_careful:
        torch.cuda.current_stream().synchronize()
    assert host.is_pinned()
    assert (host.tolist() == [1, 1, 1]) == is_careful


@pytest.mark.parametrize("is_pinned", [True, False])
def test_an_upload_reads_pinned_memory_late_and_other_memory_at_once(is_pinned):
    host = torch.ones(3, device="cpu", pin_memory=is_pinned)
    there = host.to("cuda", non_blocking=True)
    host.fill_(2)
    assert there.tolist() == [2 if is_pinned else 1] * 3


@pytest.mark.parametrize("care", ["record_stream", "wait", None])
def test_memory_that_another_stream_still_uses_must_not_be_handed_out(care):
    values, side = idle(torch.ones(3)), torch.cuda.Stream()
    with torch.cuda.stream(side):
        doubled = values * 2
    if care == "record_stream":
        values.record_stream(side)
    del values
    if care == "wait":
        torch.cuda.current_stream().wait_stream(side)
    torch.empty(3)
    if care:
        assert idle(doubled).tolist() == [2, 2, 2]
    else:
        with pytest.raises(RuntimeError, match=r"aten::mul.*freed too early"):
            torch.cuda.synchronize()


@with_and_without
def test_new_memory_is_another_streams_only_after_a_wait(is_careful):
    torch.ones(3)
    values, side = torch.empty(3), torch.cuda.Stream()
    if is_careful:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.fill_(2)
    assert (idle(values).tolist() == [2, 2, 2]) == is_careful


def test_a_copy_between_devices_orders_both():
    first = torch.ones(3, device="cuda:0") * 2
    second = first.to("cuda:1") + 1
    first.zero_()
    assert (first.tolist(), second.tolist()) == ([0, 0, 0], [3, 3, 3])


def test_waits_are_counted_and_can_be_forbidden():
    values, before = torch.ones(3), native.waits()
    (values + 1).sum().to("cpu", non_blocking=True)
    assert native.waits() == before
    for waiting in (values[0].item, values.cpu, values.nonzero):
        before = native.waits()
        waiting()
        assert native.waits() == before + 1
        torch.cuda.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            waiting()
        torch.cuda.set_sync_debug_mode("default")


def test_a_capture_runs_nothing_and_cannot_wait():
    values, graph = torch.zeros(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = values.add_(1) * 2
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            values[0].item()
        with pytest.raises(RuntimeError, match="unless the CPU tensor is pinned"):
            torch.ones(3, device="cpu").cuda()
    assert values.tolist() == [0, 0, 0]
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [4, 4, 4]
