"""The experiments of Wu et al.'s FedCO paper as plain data: their settings, and the figures that its text gives."""

from typing import Any, NamedTuple

COMMON = {
    "partition": "dirichlet",
    "clients": 10,
    "alpha": 0.05,
    "batch_size": 64,
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0.9,
}
SMALL = COMMON | {"model": "cnn", "rounds": 15, "epochs": 2, "weight_decay": 1e-5, "augment": "crop-flip"}
_FULL = COMMON | {"model": "mobilenetv2", "rounds": 100, "epochs": 10}
FULL = {
    "cifar10": _FULL | {"weight_decay": 1e-5, "augment": "crop-flip"},
    "cifar100": _FULL | {"weight_decay": 1e-4, "augment": "autoaugment"},
    "tiny-imagenet": _FULL | {"weight_decay": 1e-4, "augment": "autoaugment", "rounds": 50},
}
SIZES: dict[tuple[Any, ...], str] = {
    (50_000, 10_000, (3, 32, 32), 10): "cifar10",
    (50_000, 10_000, (3, 32, 32), 100): "cifar100",
    (100_000, 10_000, (3, 64, 64), 200): "tiny-imagenet",
}
"""Training rows, test rows, a sample's shape and classes, by which a local copy is recognised."""


class Figures(NamedTuple):
    """Published values by method, for one data set, at the settings in which they differ from the protocol."""

    data: str
    values: dict[str, float]
    at: dict[str, Any] = {}  # noqa: RUF012


class Experiment(NamedTuple):
    about: str
    methods: tuple[str, ...]
    """Empty for an experiment that does not train."""
    data: str = "cifar10"
    """At full scale. The small scale is always on CIFAR-10."""
    full: dict[str, Any] = {}  # noqa: RUF012
    """What differs from the protocol. A list is swept."""
    small: dict[str, Any] | None = None
    """The same at small scale, where that is not `full`."""
    measure: str = "accuracy"
    published: tuple[Figures, ...] = ()
    remark: str = ""


_RIVALS = ("fedavg", "fednova", "fedprox", "scaffold", "fedlc", "moon", "fedrs", "fedproc")
_ALPHAS = {"alpha": [0.05, 0.1, 0.5, 1]}
_ENDS = {"alpha": [0.05, 1]}


def _seconds(data: str, *seconds: float) -> Figures:
    methods = ("fedavg", "fedco", "fedprox", "scaffold", "moon", "fednova", "fedlc", "fedrs")
    return Figures(data, dict(zip(methods, seconds, strict=True)))


EXPERIMENTS = {
    "main": Experiment(
        "Tables 4 to 6: FedCO and eight rivals at each α",
        (*_RIVALS, "fedco", "fedco-printed"),
        full=_ALPHAS,
        small=_ENDS,
        published=(
            Figures("cifar10", {"fedavg": 66.32, "fedco": 73.64, "fedlc": 72.72, "fedrs": 71.82}),
            Figures("cifar10", {"fedco": 93.78, "fedproc": 93.07}, {"alpha": 1}),
            Figures("cifar100", {"fedco": 62.63, "fedlc": 56.77, "fedrs": 59.10}),
            Figures("cifar100", {"fedco": 74.02, "fedproc": 72.61}, {"alpha": 1}),
            Figures("tiny-imagenet", {"fedco": 37.82, "fedproc": 37.96, "fedlc": 36.86}),
            Figures("tiny-imagenet", {"fedco": 41.35}, {"alpha": 0.1}),
            Figures("tiny-imagenet", {"fedco": 47.77}, {"alpha": 0.5}),
            Figures("tiny-imagenet", {"fedco": 49.42, "fedproc": 49.34, "moon": 48.91}, {"alpha": 1}),
        ),
    ),
    "ablation": Experiment(
        "Table 3: FedCO's three parts alone, in pairs and together",
        ("fedavg", "aca", "fesa", "lasa", "aca+fesa", "lasa+fesa", "aca+lasa", "fedco"),
        published=(
            Figures("cifar10", {"fedavg": 66.32, "aca": 70.31, "fesa": 68.14, "lasa": 69.83, "fedco": 73.64}),
            Figures("cifar10", {"aca+fesa": 70.75, "lasa+fesa": 71.65, "aca+lasa": 72.58}),
            Figures("cifar100", {"fedavg": 59.45, "aca": 61.13, "fesa": 61.42, "lasa": 62.08, "fedco": 62.78}),
            Figures("tiny-imagenet", {"fedavg": 35.16, "aca": 36.23, "fesa": 36.15, "lasa": 36.53, "fedco": 37.45}),
        ),
    ),
    "lambda": Experiment(
        "Table 2: the weight λ of FeSA",
        ("fedavg", "fedco"),
        full={"fesa.weight": [0.001, 0.005, 0.01, 0.1, 1]},
        published=(Figures("cifar10", {"fedco": 62.58}),),
        remark="The paper gives 62.58% here for the settings at which its main table has 73.64%.",
    ),
    "aggregators": Experiment(
        "Figure 3: FedAvg, FedExP and ACA as the server's rule", ("fedavg", "fedexp", "aca"), full=_ALPHAS, small=_ENDS
    ),
    "epochs": Experiment(
        "Figure 4: fewer and more local epochs",
        ("fedavg", "fedco"),
        "tiny-imagenet",
        full={"epochs": [5, 10, 20]},
        small={"epochs": [1, 2, 4]},
    ),
    "clients": Experiment(
        "Figures 5 and 6: 10, 20 and 30 clients", ("fedavg", "fedco"), "tiny-imagenet", {"clients": [10, 20, 30]}
    ),
    "heatmaps": Experiment("Figure 2: the classes of 100 clients, with no training", (), full={"clients": 100}),
    "cost": Experiment(
        "Table 7: seconds and bytes a round",
        (*_RIVALS, "fedco"),
        # One cell at a time, since cells that share a machine slow each other.
        full={"rounds": 3, "eval_every": 0, "workers": 1},
        measure="seconds",
        published=(
            _seconds("cifar10", 54.4, 52.1, 62, 52.3, 60, 57.7, 54.3, 50.6),
            _seconds("cifar100", 250, 198, 220, 407, 345, 260, 192, 161),
            _seconds("tiny-imagenet", 608, 702, 740, 972, 1096, 937, 675, 644),
        ),
    ),
}
