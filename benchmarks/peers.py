"""Each peer lives in an environment of its own, so that it never meets the project's packages."""

import subprocess
import venv
from pathlib import Path

PEERS = Path(__file__).with_name(".peers")


def peer_python(name: str, *requirements: str) -> Path:
    """The interpreter of an environment that has these packages. It is made on first use."""
    python, record = PEERS / name / "bin" / "python", PEERS / name / "installed.txt"
    wanted = "\n".join(requirements)
    if not record.exists() or record.read_text() != wanted:
        venv.create(PEERS / name, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        record.write_text(wanted)
    return python
