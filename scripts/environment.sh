# Sourced by run and test. `prepare EXTRA...` makes .venv hold mlxgpt and those extras.
# shellcheck shell=sh

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd -P)
python="$root/.venv/bin/python"

# Passes over macOS's own python3, which is too old, and Intel builds on Apple Silicon.
find_python() {
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11 \
    /opt/homebrew/bin/python3 python; do
    if "$candidate" -c 'import platform, sys
rosetta = platform.machine() == "x86_64" and "ARM64" in platform.version()
sys.exit(sys.version_info < (3, 11) or rosetta)' 2>/dev/null </dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: mlxgpt needs Python 3.11 or newer, built for arm64 on a Mac (brew install python)." >&2
  return 1
}

prepare() {
  stamp="$root/.venv/.ready-$(echo "$*" | tr ' ' '+')"
  wanted="$(cksum <"$root/pyproject.toml") $root"
  if [ -x "$python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
    return
  fi
  base=$python
  [ -x "$base" ] || base=$(find_python)
  "$base" -P "$root/scripts/install.py" "$@" >&2 </dev/null
  echo "$wanted" >"$stamp"
}
