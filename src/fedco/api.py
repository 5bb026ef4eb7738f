"""The verbs of the command line, for Python."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedco import userfile
from fedco.callbacks import Callback
from fedco.config import merge, read_toml, validate
from fedco.data import sources
from fedco.display import Display, ask_consent
from fedco.engine.census import Census
from fedco.engine.folder import next_free
from fedco.engine.job import check, configure, plan
from fedco.errors import UserError, describe, extra
from fedco.events import Listener
from fedco.models.factory import ModelSource
from fedco.records import FEDERATION, REPORT, SITE, Result
from fedco.runner import CHANGEABLE, RESUMABLE, execute
from fedco.study import forecast, running
from fedco.study.grid import Grid, Methods, Options, Request
from fedco.study.reproduction import Reproduction
from fedco.study.results import Comparison
from fedco.use.model import Model

if TYPE_CHECKING:
    from fedco.report import Split

Location = str | PathLike[str]


def run(
    config: Location | None = None,
    *,
    out: Location | None = None,
    progress: bool | Listener = True,
    report: bool = True,
    on_round: Callback | None = None,
    **settings: Any,
) -> Result:
    """Train one model, and return what its run folder holds.

    `settings` are the keys of a configuration, and win over the file `config`. A section is a dict, as in
    `lasa={"temperature": 1}`. `data` may be arrays or a Dataset, `model` a module or a function of the number of
    classes, and `method` a list of names and parts. Without `out`, the folder is the next of runs/001, runs/002, ...
    `on_round` is called with each round's metrics, once the round is stored.
    """
    checked, objects = configure(read_toml(Path(config)) if config else {}, settings)
    with listening(progress) as listener:
        result = execute(checked, objects, _path(out), listener, fresh=True, on_round=on_round)
        return _reported(result, report, listener)


def resume(
    folder: Location,
    *,
    progress: bool | Listener = True,
    report: bool = True,
    on_round: Callback | None = None,
    **settings: Any,
) -> Result:
    """Go on from a run's checkpoint, to the bytes that it would have reached unbroken.

    `settings` may raise `rounds`, and change `eval_every`, `precision`, `alone`, `tensorboard` and where it runs.
    Data, a model or a method that was a Python object must be passed again.
    """
    if Comparison.holds(Path(folder).expanduser()):
        return compare(out=folder, progress=progress, report=report, **settings)  # type: ignore[return-value]
    if fixed := [key for key, value in settings.items() if key not in RESUMABLE and value is not None]:
        raise UserError(f"A run cannot change its {fixed[0]}. It can change: {', '.join(CHANGEABLE)}.")
    if (Path(folder).expanduser() / FEDERATION).exists():
        return serve(out=folder, progress=progress, report=report, on_round=on_round, **settings)
    if (Path(folder).expanduser() / SITE).exists():
        raise UserError(f"{folder} is a site's folder. The same `fedco join` again goes on with it.")
    result = Result.read(Path(folder).expanduser())
    with listening(progress) as listener:
        more = any(settings.get(key) and not result.config.get(key) for key in ("alone", "tensorboard"))
        if not more and result.summary.get("rounds") == (settings.get("rounds") or result.config.get("rounds", 0)):
            listener.note(f"{result.folder} has finished its {result.summary['rounds']} rounds. --rounds adds more.")
        else:
            result = execute(
                *configure(result.config, settings), result.folder, listener, fresh=False, on_round=on_round
            )
        return _reported(result, report, listener)


def serve(
    config: Location | None = None,
    *,
    federation: Location | None = None,
    listen: str | None = None,
    out: Location | None = None,
    progress: bool | Listener = True,
    report: bool = True,
    on_round: Callback | None = None,
    **settings: Any,
) -> Result:
    """Coordinate a run over the sites that the folder `federation` has admitted. If `out` holds one, go on with it.

    `settings` are those of `run`, with `deadline` and `quorum`. Those of the data and its split are not used.
    """
    coordinator = extra("fedco.sites.coordinator", "sites")
    layers = [read_toml(Path(config)) if config else {}, settings]
    with listening(progress) as listener:
        result = coordinator.serve(layers, _path(federation), listen, _path(out), listener, on_round)
        return _reported(result, report, listener)


def join(
    address: str,
    *,
    certificate: Location,
    data: object,
    key: Location | None = None,
    code: Sequence[str] = (),
    out: Location | None = None,
    yes: bool = False,
    dp_epsilon: float | None = None,
    dp_delta: float | None = None,
    secure_sum: bool | None = None,
    device: str | None = None,
    precision: str | None = None,
    label: str | None = None,
    threads: int | None = None,
    decimal: str | None = None,
    progress: bool | Listener = True,
) -> Result:
    """Take part in the run at `address` as a site, and return its folder once the final model is there.

    It shows what it will send and asks, unless `yes`. `code` names this site's copies of the run's own model and parts.
    With `dp_epsilon` or `secure_sum`, it refuses a run that protects its records less.
    """
    member = extra("fedco.sites.member", "sites")
    own = {"device": device, "precision": precision, "label": label}
    settings = merge(own, {"engine.threads": threads, "table.decimal": decimal})
    check(configure(settings)[0])
    demands = configure({"dp_epsilon": dp_epsilon, "dp_delta": dp_delta, "secure_sum": secure_sum})[0]
    check(demands)
    source = sources.locate(fspath(data)) if isinstance(data, str | PathLike) else data
    files = [userfile.absolute(name) for name in ([code] if isinstance(code, str) else code)]
    credentials = member.Credentials.read(Path(certificate).expanduser(), _path(key))
    with listening(progress, bar=False) as listener:
        site = member.Site(
            credentials, source, files, settings, _path(out), demands, listener.note if yes else ask_consent
        )
        return member.join(address, site, listener)


def load(folder: Location, *, model: ModelSource | None = None) -> Model:
    """A finished run's model, for `predict` and `export`.

    `model` is needed if that was a Python object, or if its file has moved. Loading runs that file.
    """
    return Model(Path(folder).expanduser(), model)


def compare(
    config: Location | None = None,
    *,
    methods: Methods | None = None,
    seeds: int | None = None,
    out: Location | None = None,
    sweep: Mapping[str, Any] | None = None,
    baseline: str | None = None,
    target: float | None = None,
    tune: int | None = None,
    progress: bool | Listener = True,
    report: bool = True,
    **settings: Any,
) -> Comparison:
    """Run `methods` × `seeds` (default 3) × the values in `sweep`, and return what the comparison's folder holds.

    `settings` are those of `run`. `methods` is a list of what `run` takes as a method, or a dict that names each.
    What `out` already holds is kept, and extended. Without `methods`, its own methods and settings hold.
    """
    options = validate(Options, {"seeds": seeds, "target": target, "tune": tune})
    request = Request(methods, [read_toml(Path(config)) if config else {}, settings], sweep or {}, baseline, options)
    with listening(progress) as listener:
        comparison = running.compare(request, _path(out), listener)
        if report:
            _draw(comparison.folder, listener, pdf=True)
        return comparison


def reproduce(
    name: str,
    /,
    *,
    scale: str = "small",
    out: Location | None = None,
    methods: Methods | None = None,
    seeds: int = 1,
    dry_run: bool = False,
    progress: bool | Listener = True,
    report: bool = True,
    **settings: Any,
) -> Comparison | Path | None:
    """Run an experiment of the FedCO paper, at "small" or "full" scale. `settings` win over its protocol.

    "heatmaps" returns the path of its page. A dry run says how long the experiment would take, and returns nothing.
    """
    folder, options = _path(out), validate(Options, {"seeds": seeds})
    with listening(progress) as listener:
        chosen = Reproduction.of(name, scale, settings.get("data"), listener)
        if not chosen.experiment.methods:
            listener.note("Expected time: seconds, since nothing is trained")
            folder = None if dry_run else folder or next_free()
            partition(out=folder, progress=listener, **chosen.settings | settings)
            return folder and folder / REPORT

        def checked(grid: Grid) -> None:
            chosen.attach_figures(grid.plan, listener)
            forecast.announce(grid, folder, listener)

        request = Request(methods or chosen.experiment.methods, [chosen.settings, settings], options=options)
        if dry_run:
            with running.prepared(request, folder, listener) as grid:
                checked(grid)
            return None
        comparison = running.compare(request, folder, listener, checked)
        if report:
            _draw(comparison.folder, listener, pdf=True)
        return comparison


def partition(
    config: Location | None = None, *, out: Location | None = None, progress: bool | Listener = True, **settings: Any
) -> "Split":
    """The split that `run` would use with the same settings. With `out`, also write its page, figures and counts."""
    from fedco.report import Split, write_partition

    with listening(progress) as listener:
        checked, objects = configure(read_toml(Path(config)) if config else {}, settings)
        plain = {"dp_epsilon": None, "dp_delta": None, "dp_unit": None, "secure_sum": False}
        job = plan(checked.model_copy(update=plain), objects, listener)
    split = Census.of(job).describe()
    if out is not None:
        deciding = {"data", "partition", "clients", "alpha", "validation", "seed", "split"}
        write_partition(split, out, job.config.model_dump(include=deciding))
    return Split.of(split)


@contextmanager
def listening(progress: bool | Listener, bar: bool = True) -> Iterator[Listener]:
    if progress is True:
        with Display(bar) as display:
            yield display
    else:
        yield progress or Listener()


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


def _reported(result: Result, report: bool, listener: Listener) -> Result:
    if report:
        _draw(result.folder, listener)
    return result


def _draw(folder: Path, listener: Listener, pdf: bool = False) -> None:
    """The results are on disk by now, so no failure here may cost the caller them."""
    listener.begin("Drawing the report", 0)
    try:
        from fedco.report import write

        write(folder, pdf)
    except Exception as error:
        retry = f"fedco report {shlex.quote(str(folder))}"
        listener.note(f"The results are saved, but their report was not drawn. {describe(error)}\nTry again: {retry}")
