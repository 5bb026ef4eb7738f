"""What a site remembers of a run: its data, and what its operator has agreed to."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedco.config import Config
from fedco.engine.folder import RunFolder
from fedco.errors import UserError
from fedco.records import SITE, read_json, write_whole
from fedco.sites.messages import Unsound


class Record(BaseModel):
    run: str
    consented: list[str] = []
    """Digests of the texts that the operator has agreed to."""
    rows: tuple[int, int] | None = None
    """Training and test rows, when the sites agreed."""
    data: str | None = None
    promised: dict[str, Any] = {}
    """The settings on which its privacy rests."""
    accuracy: float | None = None
    """On its own test rows, at the last final test that it took part in."""


class SiteFolder(RunFolder):
    record: Record

    def __init__(self, path: Path, ask: Callable[[str], None]) -> None:
        super().__init__(path)
        self._ask = ask

    def enter(self, run: str, config: Config) -> None:
        """Once it is locked."""
        record = Record.model_validate(read_json(self.path / SITE)) if (self.path / SITE).exists() else None
        if not record:
            self.refuse_if_used()
        elif record.run != run and (record.data or record.promised):
            raise UserError(f"{self.path} holds this site's part in another run. Give another --out.")
        if not record or record.run != run:
            record = Record(run=run)
        if changed := [key for key, was in record.promised.items() if getattr(config, key) != was]:
            raise Unsound(f"It changes {changed[0]}, on which this site's privacy rests")
        self.record, self._config = record, config

    def require_consent(self, text: str) -> None:
        if (digest := hashlib.sha256(text.encode()).hexdigest()) not in self.record.consented:
            self._ask(text)
            self.record.consented.append(digest)
        self.save()

    def promise(self, *keys: str) -> None:
        """Under privacy, these settings are final from here on."""
        if self._config.private:
            self.record.promised |= {key: getattr(self._config, key) for key in keys}

    def save(self) -> None:
        write_whole(self.path / SITE, self.record.model_dump_json().encode())
