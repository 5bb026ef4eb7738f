from functools import partial, wraps
from threading import Lock

import pytest
import torch
from nvflare.fuel.f3 import communicator
from site_support import Network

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
    yield partial(Network, tmp_path)
    torch.set_num_threads(threads)
    communicator._exit_func()  # what a failed test has left would keep the process from ending
