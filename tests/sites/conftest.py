from functools import partial, wraps
from threading import Lock
from time import monotonic

import pytest
import torch
from nvflare.fuel.f3 import communicator
from site_support import Network
from support import wait_until

from fedco.sites import post
from fedco.sites.member import Member


@pytest.fixture
def network(tmp_path, monkeypatch):
    """Makes a federation of the named sites. They take turns, since threads share the global generators."""
    turn, threads = Lock(), torch.get_num_threads()

    def in_turn(method):
        @wraps(method)
        def locked(*args):
            with turn:
                return method(*args)

        return locked

    for name in "__init__", "do":
        monkeypatch.setattr(Member, name, in_turn(getattr(Member, name)))
    monkeypatch.setattr("fedco.sites.coordinator.GRACE", 0)
    yield partial(Network, tmp_path)
    torch.set_num_threads(threads)
    communicator._exit_func()  # what a failed test has left would keep the process from ending


@pytest.fixture
def miss_deadline(monkeypatch):
    """For a site to call: once all others have answered, the coordinator's clock jumps past any deadline."""
    ask, offices, jumps = post.Office.ask, [], []
    monkeypatch.setattr(post.Office, "ask", lambda one, *args, **more: offices.append(one) or ask(one, *args, **more))
    monkeypatch.setattr(post, "monotonic", lambda: monotonic() + 1e6 * len(jumps))

    def miss():
        asked = offices[-1]._open
        wait_until(lambda: len(asked.sizes) == len(asked.sites) - 1)
        jumps.append(asked)

    return miss
