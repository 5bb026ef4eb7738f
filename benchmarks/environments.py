"""The peers' own Python environments. Their requirements conflict with each other's and with fedco's."""

import subprocess
from importlib.metadata import version
from pathlib import Path

from workloads import HERE

PEERS = {"Flower": "flwr[simulation]==1.42.0", "pfl": "pfl==0.6.0"}


def interpreter(peer: str, python: str) -> Path:
    """Installs the peer on first use, beside the PyTorch that fedco has."""
    folder, wanted = HERE / ".peers" / peer.lower(), [PEERS[peer], f"torch=={version('torch')}"]
    found, record = folder / "bin" / "python", folder / "installed"
    if not record.exists() or record.read_text().split() != wanted:
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([found, "-m", "pip", "install", "--quiet", *wanted], check=True)
        record.write_text(" ".join(wanted))
    return found
