# Sourced by the other scripts. `environment EXTRAS` makes or reuses the virtual environment, and puts it on PATH.
# PYTHON chooses the interpreter, and BATCHREG_VENV the folder (default: .venv).
# shellcheck shell=bash
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

environment() {
    local venv=${BATCHREG_VENV:-$ROOT/.venv} python=${PYTHON:-python3} wanted stamp
    if [[ ! -x $venv/bin/pip ]]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            { echo "This needs Python 3.11 or later. Set PYTHON to one." >&2 && exit 1; }
        "$python" -m venv "$venv"
    fi
    wanted="$ROOT $(cksum <"$ROOT/pyproject.toml")" stamp=$venv/.installed-${1:-core}
    if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
        echo "Installing into $venv ..." >&2
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$ROOT${1:+[$1]}" >&2
        echo "$wanted" >"$stamp"
    fi
    "$venv/bin/python" -m compileall -q "$ROOT/registry" "$ROOT/backends" # as pip does for an ordinary install
    export PATH=$venv/bin:$PATH
}
