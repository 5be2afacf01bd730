# Sourced by the tools: moves to the repository root and defines how their virtual environments are kept up to date.
# PYTHON names the interpreter for a new environment.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1
# Compiling every module of torch and the rest takes minutes. Python compiles those that are used on first import.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

# refresh FOLDER INSTALL FILE...: makes the environment in FOLDER and calls INSTALL with its Python, unless that has
# already succeeded for these files' present content.
refresh() {
    local folder=$1 install=$2 wanted
    shift 2
    wanted="$PWD $(cat "$@" | cksum)"
    if [[ -x $folder/bin/python && -f $folder/installed && $(<"$folder/installed") == "$wanted" ]]; then
        return
    fi
    echo "Installing the pinned packages into $folder" >&2
    [[ -x $folder/bin/pip ]] || "${PYTHON:-python3}" -m venv "$folder"
    "$install" "$folder/bin/python" >&2
    echo "$wanted" >"$folder/installed"
}

install_development() {
    "$1" -m pip install --quiet -r requirements/dev.txt
    "$1" -m pip install --quiet --no-deps --no-build-isolation -e .
}

refresh_development() {
    refresh .venv install_development requirements/dev.txt requirements/pins.txt pyproject.toml
}

# run_tests FOLDER ARGUMENT...: becomes pytest, from the environment in FOLDER.
run_tests() {
    # A file stays in one process, so that its fixtures, some of which start ranks, are made once.
    exec "$1/bin/python" -m pytest -n 2 --dist loadfile "${@:2}"
}
