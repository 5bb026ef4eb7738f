"""The hooks that a part may fill. Each has a default that does nothing, or what FedAvg does."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ClassVar, Concatenate, Literal

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedco.config import Settings
from fedco.methods.context import Batch, Client, Server, Total
from fedco.methods.survey import Respondent, Survey
from fedco.models.weights import Layout, Weights

Need = Literal["features", "moments", "batchnorm", "sgd"]

ROLES = {
    "objective": "objective",
    "penalty": "penalty",
    "correction": "gradient correction",
    "weighting": "weighting",
    "step": "server step",
    "keeps": "personal layers",
    "finish": "finishing step",
}
"""The hooks that give a part its role, and what each role is called."""
HOOKS = (*ROLES, "rescale", "send", "receive", "deliver", "answer")


class Part(Settings):
    """One piece of a method. Its fields are its settings, and the hooks that it fills are its roles."""

    name: ClassVar[str] = "part"
    """The class's name in lower case."""
    source: ClassVar[str] = ""
    needs: ClassVar[tuple[Need, ...]] = ()
    reference: ClassVar[Literal["pooled", "alone"] | None] = None
    """Set on the two baselines that are no federation, and so send nothing."""
    sends: ClassVar[str | None] = None
    """For a site's operator: what `weighting`, `send` and `answer` disclose. Empty if `send` only keeps state."""
    per_record: ClassVar[bool] = False
    """Promises that its loss is a mean of each row's own, and that nothing else in it reads rows or labels."""
    costs: ClassVar[tuple[str, ...]] = ()
    """Settings that buy accuracy with time or bytes. Tuning leaves them alone."""
    if_trained: ClassVar[Mapping[str, Any]] = {}
    """Other defaults for a model whose BatchNorm layers come trained, unless the user gives a setting of the part."""
    stage: ClassVar[int] = 0
    """Finishing steps run from the lowest stage up."""
    replayable: ClassVar[bool] = True
    """Lets a GPU replay the step, and train clients side by side. A part of your own must set it itself.

    It promises that no hook draws from the host's generators, and that from a client's second batch of each size on,
    `objective`, `penalty` and `correction` run the same tensor operations and read no tensor's value in Python.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = cls.__name__.lower()
        if not cls.__module__.startswith("fedco."):  # a promise is not inherited
            cls.sends, cls.per_record = vars(cls).get("sends"), vars(cls).get("per_record", False)
        cls.replayable = vars(cls).get("replayable", cls.__module__.startswith("fedco."))

    @classmethod
    def fills(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Part, hook)

    def keeps(self, layout: Layout, norms: list[str]) -> list[str]:
        """The names of the model's tensors that a client keeps for itself. `norms` names the BatchNorm layers."""
        return []

    def objective(self, batch: Batch, client: Client) -> Tensor:
        """The loss of a batch."""
        return cross_entropy(batch.logits, batch.labels)

    def penalty(self, batch: Batch, client: Client) -> Tensor | None:
        """A term to add to the loss."""
        return None

    def correction(self, client: Client) -> Tensor | None:
        """A vector like `client.parameters` to add to the gradient at this step, before momentum."""
        return None

    def weighting(self, client: Client) -> float:
        """How much the trained client counts, on the scale of its number of samples."""
        return client.size

    def rescale(self, client: Client) -> float:
        """A factor on the change of the trained client's parameters."""
        return 1.0

    def send(self, client: Client) -> dict[str, Tensor]:
        """Tensors for the server to sum, under keys that start with the part's name. May set `client.state`."""
        return {}

    def step(self, server: Server, total: Total) -> Tensor:
        """What the server adds to the global parameters."""
        return total.delta

    def receive(self, server: Server, total: Total) -> None:
        """Change `server.state` or `server.shared`, before the global model moves."""

    def deliver(self, server: Server, weights: Weights) -> Weights:
        """The model to evaluate and to hand over, in place of `weights`."""
        return weights

    def finish(self, server: Server, weights: Weights, survey: Survey) -> Weights:
        """The model to hand over after the last round. It may ask the clients, and must leave `server` as it is."""
        return weights

    def answer(self, question: str, client: Respondent) -> dict[str, Tensor]:
        """Tensors for the server to sum, when this part's `finish` asks."""
        return {}


def once[P: Part, **A, R](compute: Callable[Concatenate[P, Client, A], R]) -> Callable[Concatenate[P, Client, A], R]:
    """Make a part's method compute its result once for each client, round and further arguments."""

    @wraps(compute)
    def remembered(part: P, client: Client, /, *args: A.args, **kwargs: A.kwargs) -> R:
        key = (compute, part.name, args, tuple(kwargs.items()))
        if key not in client.memo:
            client.memo[key] = compute(part, client, *args, **kwargs)
        return client.memo[key]

    return remembered
