"""Install fedco from a wheel and from this repository's git URL, outside the checkout, and train with each.

The dependencies are several gigabytes, so the new environments borrow them from the one that runs this script.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def check(requirement: str, folder: Path, *flags: str) -> None:
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", requirement], check=True, cwd=folder)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    origin = subprocess.check_output([python, "-c", "import fedco; print(fedco.__file__)"], cwd=folder, text=True)
    assert Path(origin.strip()).resolve().is_relative_to(packages.resolve()), origin
    subprocess.run([folder / "env/bin/fedco", "run", "--rounds", "3", "--out", "run", *flags], check=True, cwd=folder)
    accuracy = json.loads((folder / "run/summary.json").read_text())["test_accuracy"]
    assert accuracy > 0.6, accuracy
    assert (folder / "run/report.html").is_file()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", scratch, ROOT], check=True)
        (wheel,) = scratch.glob("*.whl")
        check(str(wheel), scratch / "wheel")
        check(f"git+{ROOT.as_uri()}", scratch / "git", "--model", "mlp")


if __name__ == "__main__":
    main()
