"""`fedco federation`, `fedco serve` and `fedco join`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedco.cli import train
from fedco.cli.options import ConfigFile, run_flags
from fedco.errors import extra

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The federation's folder, on the coordinator's machine")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The site's name")]
_SIMULATED = ("data", "partition", "clients", "alpha", "device", "workers", "executor", "ray_address", "faulty")


def create(folder: Folder) -> None:
    """At the coordinator: make a federation's authority, and the coordinator's certificate."""
    trust = _trust()
    made = trust.Federation.create(folder.expanduser())
    print(f"Made {folder}. Its keys stay on this machine.\nFederation: {trust.fingerprint(made.credentials.authority)}")


def request(name: Name, out: Annotated[Path, typer.Option(metavar="DIR", help="Where to put them")] = Path()) -> None:
    """At a site: make its private key, and a request to be admitted."""
    trust = _trust()
    path, made = trust.request(name, out.expanduser())
    print(f"Send {path} to the coordinator's operator. {path.with_suffix('.key')} stays on this machine.")
    print(f"{name}: {trust.fingerprint(made)}")


def admit(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="NAME.csr", help="A site's request")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: NAME.crt beside the request")] = None,
) -> None:
    """At the coordinator: admit a site, and make its certificate."""
    trust = _trust()
    path, name = (federation := trust.Federation(folder.expanduser())).admit(file.expanduser(), out)
    print(f"Send {path} back to the site, once its operator has read you this same line:")
    print(f"{name}: {trust.fingerprint(federation.certificate(name))}")


def revoke(folder: Folder, name: Name) -> None:
    """At the coordinator: shut a site out, at once and of a running federation too."""
    _trust().Federation(folder.expanduser()).revoke(name)
    print(f"{name} is revoked.")


def show(folder: Folder) -> None:
    """At the coordinator: list the admitted sites."""
    trust = _trust()
    federation = trust.Federation(folder.expanduser())
    print(f"Federation: {trust.fingerprint(federation.credentials.authority)}")
    for name in federation.members():
        print(f"{name}: {trust.fingerprint(federation.certificate(name))}")


@run_flags(without=_SIMULATED)
def serve(
    config: ConfigFile = None,
    federation: Annotated[Path | None, typer.Option(metavar="DIR", help="From `fedco federation create`")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: 0.0.0.0:7243")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder to make or go on with")] = None,
    deadline: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Until a round goes on with a quorum. Default: 3600")
    ] = None,
    quorum: Annotated[
        int | None, typer.Option(metavar="N", help="The fewest sites of a round. Default: more than half")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Coordinate a run over real sites. It needs no data."""
    from fedco import api

    settings = {"deadline": deadline, "quorum": quorum} | settings
    train.conclude(api.serve(config, federation=federation, listen=listen, out=out, **settings))


@run_flags("label", "device", "precision")
def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The coordinator's. The port defaults to 7243")],
    certificate: Annotated[Path, typer.Option(metavar="NAME.crt", help="From `fedco federation admit`")],
    data: Annotated[str, typer.Option(metavar="PATH", help="This site's own rows")],
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: NAME.key beside the certificate")] = None,
    code: Annotated[
        list[str] | None, typer.Option(metavar="FILE.py:NAME", help="This site's copy of the run's own model or part")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For its log, state and model")] = None,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: the run's, or else all cores")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="point|comma", help="The mark in this site's table")] = None,
    dp_epsilon: Annotated[
        float | None, typer.Option(metavar="X", help="Refuse a run with less privacy for each record than this")
    ] = None,
    dp_delta: Annotated[float | None, typer.Option(metavar="X", help="And than this. Default: 1e-5")] = None,
    secure_sum: Annotated[bool, typer.Option("--secure-sum", help="Refuse a run without a secure sum")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Show what will be sent, and do not ask")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Take part in a run as a site. It only dials out."""
    from fedco import api

    own: dict[str, Any] = {
        "key": key,
        "code": code or (),
        "out": out,
        "threads": threads,
        "decimal": decimal,
        "dp_epsilon": dp_epsilon,
        "dp_delta": dp_delta,
        "secure_sum": secure_sum,
        "yes": yes,
    }
    result = api.join(address, certificate=certificate, data=data, **own, **settings)
    here = "" if (accuracy := result.summary["site_accuracy"]) is None else f", and {accuracy:.2%} here"
    print(f"Test accuracy {result.test_accuracy:.2%} over the sites{here}. The model is in {result.folder}")


def _trust() -> Any:
    return extra("fedco.sites.trust", "sites")
