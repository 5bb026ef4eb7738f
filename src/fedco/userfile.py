"""Loads `FILE.py:NAME`, by which users bring their own model or part."""

import importlib.util
import sys
import zlib
from pathlib import Path
from typing import Any

from fedco.errors import UserError, describe, unknown
from fedco.seeds import unseen_draws


def is_reference(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


def absolute(reference: str) -> str:
    """The same reference, good from any folder."""
    file, name = _split(reference)
    return f"{file}:{name}"


def load(reference: str) -> Any:
    file, name = _split(reference)
    source = file.read_bytes()
    # Named by its content, so that a notebook which edits the file gets the new code, and runs the same code once.
    module_name = f"fedco_user_{zlib.crc32(bytes(file) + source):08x}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # the file may import its neighbours
        try:
            with unseen_draws():
                exec(compile(source, str(file), "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise UserError(f"Cannot load {file}. {describe(error)}") from error
    found = vars(sys.modules[module_name])
    if name not in found:
        own = [key for key, value in found.items() if getattr(value, "__module__", None) == module_name]
        raise UserError(f"In {file}: {unknown('name', name, own)}")
    return found[name]


def _split(reference: str) -> tuple[Path, str]:
    path, colon, name = reference.rpartition(":")
    if not colon or not name.isidentifier():
        raise UserError(f"Say what to take from the file, as in {reference.removesuffix(':')}:NAME.")
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise UserError(f"There is no file {file} that can be read.")
    return file, name
