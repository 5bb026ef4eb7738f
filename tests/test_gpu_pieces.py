"""The pieces of the GPU path that a CPU can run."""

import numpy as np
import pytest
import torch
from support import model_bytes, owned

from fedco.data.batches import Batcher
from fedco.data.resident import ResidentBatcher
from fedco.data.sources import load
from fedco.engine.sums import LARGE, DeviceSum, Sum
from fedco.events import Listener
from fedco.methods import Part, registry

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize(
    ("shape", "augment"),
    [
        ((9, 7, 3), "crop-flip"),
        ((3, 5, 1), "crop-flip"),
        ((9, 7, 3), "autoaugment"),
        ((9, 7, 3), "none"),
        ((6,), "none"),
    ],
)
def test_resident_data_gives_the_hosts_batches(shape, augment, room, device, monkeypatch):
    monkeypatch.setattr("fedco.data.resident.RUN", 16 * np.prod(shape))
    data = load(owned([np.arange(60) % 3], shape)["data"], Listener())
    rows, sizes = np.random.default_rng(0).permutation(60)[:41], [8, 8, 8, 8, 9]
    found = []
    for batcher in Batcher(data, augment), ResidentBatcher(data, augment, device, room):
        batches = batcher.epoch(data.train.x, rows, sizes, np.random.default_rng(1))
        found.append([*batches, batcher.plain(data.test.x, np.array([5, 2]))])
    assert [len(batch) for batch in found[1]] == [*sizes, 2]
    for theirs, ours in zip(*found, strict=True):
        assert ours.device.type == device and ours.cpu().equal(theirs)
        assert ours.ndim == 2 or ours.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_on_the_device_has_the_hosts_bits(device):
    noise, host, ours = torch.Generator().manual_seed(0), Sum(), DeviceSum()
    for factor in 0.3, 1e-4, 17.0:
        after, before = torch.randn(2, LARGE, generator=noise)
        after[0] = before[0] = -torch.inf
        for total, where in (host, "cpu"), (ours, device):
            total.add("change", after.to(where), before.to(where), factor)
            total.add("whole", after[1:].repeat(2).to(where))
            total.add("small", factor)
    fetched = ours.fetched()
    assert ours.large.keys() == {"change", "whole"} and fetched.reach == host.reach
    assert all(np.array_equal(fetched.values[key], value) for key, value in host.values.items())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e9])
def test_a_sum_on_the_device_refuses_what_it_cannot_hold(value, device):
    values = torch.zeros(LARGE, device=device)
    values[77] = value
    with pytest.raises(OverflowError):
        DeviceSum().add("change", values)


def test_only_a_part_that_says_so_is_replayed():
    class Silent(registry.PARTS["lasa"]):
        pass

    class Sworn(Part):
        replayable = True

    assert all(kind.replayable for kind in registry.PARTS.values())
    assert (Silent.replayable, Sworn.replayable) == (False, True)


class Interleaved:
    """Stands in for the GPU's executor: twins of one worker take a step in turn."""

    def __init__(self, workers):
        pass

    def start(self, worker, note):
        self.workers = [worker, worker.twin(), worker.twin()]

    def exchange(self, request, items, advance):
        total = DeviceSum()
        for start in range(0, len(items), 3):
            works = [one.serve(request, item, total) for one, item in zip(self.workers, items[start:], strict=False)]
            while works:
                works = [work for work in works if next(work, None) is not None]
        return total.fetched()

    def close(self):
        pass


@pytest.mark.parametrize("method", ["fedco", "moon+scaffold", "fedbn+fedntd"])
def test_twins_that_take_turns_share_nothing(method, train, monkeypatch):
    labels = [np.arange(30) % 4, np.arange(21) % 2, np.zeros(9, int), np.arange(12) % 3]
    settings = owned(labels, shape=(8, 8, 3)) | {"method": method, "batch_size": 8, "augment": "crop-flip"}
    expected = train(**settings)
    monkeypatch.setattr("fedco.runner.LocalExecutor", Interleaved)
    with torch.random.fork_rng([]):
        assert model_bytes(train(**settings)) == model_bytes(expected)
