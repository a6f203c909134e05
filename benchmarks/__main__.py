"""Every benchmark in turn, which takes long. Keep the machine otherwise idle.

    python -m benchmarks [BANKING77_FOLDER]

Without the folder, the two that need it are left out.
"""

import subprocess
import sys

timed = ("speed", "conversations", "observing", "export_spans", "import_logs", "review", "screens")
runs = [
    [name]
    for name in (
        *timed,
        "proposers",
        "kills",
        "verdicts",
        "cheaters",
        "demo",
        "census_purity",
        "judge",
        "census_kinds",
        "trends",
    )
]
if sys.argv[1:]:
    runs += [[name, sys.argv[1]] for name in ("demo_banking77", "gain")]
fell_short = []
for name, *arguments in runs:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
        fell_short.append(name)
if fell_short:
    sys.exit(f"\nFailed, or missed a target: {', '.join(fell_short)}")
