"""One step of local training, either computed or replayed from a CUDA graph."""

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor

from fedco.engine.optimizer import Optimizer
from fedco.errors import UserError, describe
from fedco.methods.context import Batch, Client
from fedco.methods.method import Method
from fedco.models.network import Network

WORTH_CAPTURING = 4
"""The fewest steps of one batch size that repay a graph which serves a single client."""


class Step:
    def __init__(self, network: Network, optimizer: Optimizer, method: Method, device: str) -> None:
        self._network, self._optimizer, self._method = network, optimizer, method
        self.losses = torch.zeros((), dtype=torch.float64, device=device)
        """The loss, summed over the samples that the client has trained on."""

    def begin(self, client: Client, sizes: list[int]) -> None:
        """`sizes` are those of an epoch's batches."""
        self._client = client
        self._optimizer.reset()
        self.losses.zero_()

    def take(self, inputs: Tensor, labels: Tensor, positions: Tensor) -> None:
        logits, features, moments = self._network.train(inputs, self._method.wants_moments)
        batch = Batch(inputs, labels, positions, logits, cast(Tensor, features), moments)
        with torch.enable_grad():
            loss = self._method.loss(batch, self._client)
        loss.backward()
        self._optimizer.step(self._method.corrections(self._client))
        self.losses.add_(loss.detach(), alpha=len(labels))

    def close(self) -> None:
        """Free what the device holds for the step, without waiting for the garbage collector."""


class ReplayedStep(Step):
    """Computes the first batch of each size, captures the second, and replays that from then on.

    The first one fills what parts compute once, and lets cuDNN and Triton choose their kernels. All three ways run
    the same kernels on the same buffers, and so give the same bytes.
    """

    def __init__(self, network: Network, optimizer: Optimizer, method: Method, device: str) -> None:
        super().__init__(network, optimizer, method, device)
        self._buffers: dict[int, list[Tensor]] = {}
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._first: torch.cuda.CUDAGraph | None = None
        """Keeps alive the pool of memory that the graphs share.

        Freeing a graph can free its stream's cuBLAS workspace, which the others use. So they all go together.
        """

    def begin(self, client: Client, sizes: list[int]) -> None:
        super().begin(client, sizes)
        self._rare = set()
        if self._method.steps_by_client:
            self._buffers, self._graphs = {}, {}
            epochs = client.config.epochs
            self._rare = {size for size, count in Counter(sizes).items() if count * epochs < WORTH_CAPTURING}

    def take(self, inputs: Tensor, labels: Tensor, positions: Tensor) -> None:
        size, batch, compute = len(labels), (inputs, labels, positions), super().take
        if size not in self._buffers or size in self._rare:
            self._buffers[size] = [tensor.clone() for tensor in batch]
            compute(*self._buffers[size])
            return
        torch._foreach_copy_(self._buffers[size], batch)
        if size not in self._graphs:
            self._graphs[size] = self._capture(lambda: compute(*self._buffers[size]))
            self._first = self._first or self._graphs[size]
        self._graphs[size].replay()

    def close(self) -> None:
        self._buffers, self._graphs, self._first = {}, {}, None

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would wait for every other client on the device, and empty the allocator's cache.
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # CUDA forbids freeing an old graph during a capture
        try:
            graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            work()
        except BaseException as error:
            with suppress(RuntimeError):  # which would hide the cause
                graph.capture_end()
            if isinstance(error, RuntimeError):
                raise UserError(
                    f"The GPU cannot capture this step. Set engine.fast=false. {describe(error)}"
                ) from error
            raise
        else:
            graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph
