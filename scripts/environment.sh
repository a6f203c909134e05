# Sourced by the other scripts: makes .venv, installs this checkout with the extras named in
# $extras, and puts it first on PATH. It installs again only when pyproject.toml has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

is_fit() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

# macOS's own python3 is 3.9. The newest comes last, since its wheels are the last to be built.
find_python() {
  local name
  for name in "$@"; do
    if is_fit "$name"; then
      echo "$name"
      return
    fi
  done
  echo "llmobs-tui needs Python 3.11 or later, and none of these is one: $*" >&2
  echo "Install one, or name yours: PYTHON=/path/to/python $0" >&2
  return 1
}

make_venv() {
  local python
  if [ -n "${PYTHON:-}" ]; then
    python=$(find_python "$PYTHON") || return
  else
    python=$(find_python python3 python3.13 python3.12 python3.11 python3.14 python) || return
  fi
  rm -rf "$venv"
  "$python" -m venv "$venv"
}

install() {
  "$venv/bin/python" -m pip install --quiet --editable "$root[$extras]" >&2
}

if ! [ -x "$venv/bin/python" ] || ! cmp -s "$root/pyproject.toml" "$venv/installed-$extras.toml"; then
  echo "Installing into $venv" >&2
  if is_fit "$venv/bin/python"; then
    install
  elif ! { make_venv && install; }; then
    # Or the next try, with another Python, would take this one up again.
    rm -rf "$venv"
    exit 1
  fi
  cp "$root/pyproject.toml" "$venv/installed-$extras.toml"
fi
# Without bytecode, each process that a test starts would compile the whole package again.
unset PYTHONDONTWRITEBYTECODE
export PATH=$venv/bin:$PATH
