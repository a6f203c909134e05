# Sourced by the other scripts: makes .venv, installs this checkout with the extras named in
# $extras, and puts it first on PATH. It installs again only when pyproject.toml has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

if ! cmp -s "$root/pyproject.toml" "$venv/installed-$extras.toml"; then
  echo "Installing into $venv" >&2
  [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --editable "$root[$extras]" >&2
  cp "$root/pyproject.toml" "$venv/installed-$extras.toml"
fi
# Without bytecode, each process that a test starts would compile the whole package again.
unset PYTHONDONTWRITEBYTECODE
export PATH=$venv/bin:$PATH
