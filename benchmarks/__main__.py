"""Every benchmark in turn, for about 40 minutes on two cores. Keep the machine otherwise idle.

    python -m benchmarks [BANKING77_FOLDER]

Without the folder, the two that need it are left out.
"""

import subprocess
import sys

plain = ("speed", "export_spans", "screens", "verdicts", "cheaters", "census_purity")
runs = [[name] for name in plain]
if sys.argv[1:]:
    runs += [[name, sys.argv[1]] for name in ("demo_banking77", "gain")]
fell_short = []
for name, *arguments in runs:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
        fell_short.append(name)
if fell_short:
    sys.exit(f"\nFailed, or missed a target: {', '.join(fell_short)}")
