"""The `fedco` program: its commands and its exit codes."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from fedco.cli import methods, report, sites, study, train, use
from fedco.errors import FedcoError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fedco {version('fedco')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version")
    ] = False,
) -> None:
    """Federated learning for data that is split unevenly among its owners."""


def _without_traceback(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**values: Any) -> None:
        try:
            command(**values)
        except FedcoError as error:
            _leave(f"Error: {error}", error.exit_code)
        except KeyboardInterrupt as interrupt:
            _leave(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]), 130)

    return guarded


def _leave(message: str, status: int) -> None:
    from fedco.display import printable

    print(printable(message), file=sys.stderr)
    raise typer.Exit(status)


for _command in (
    train.run,
    study.resume,
    use.predict,
    use.export,
    study.compare,
    study.reproduce,
    report.report,
    report.partition,
    methods.methods,
    sites.serve,
    sites.join,
):
    app.command()(_without_traceback(_command))

_federation = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Say who may take part in real runs.")
app.add_typer(_federation, name="federation")
for _command in sites.create, sites.request, sites.admit, sites.revoke, sites.show:
    _federation.command()(_without_traceback(_command))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="fedco")
