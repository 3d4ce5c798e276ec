# Sourced by the scripts here, which run the tests on other platforms from one x86-64 Linux machine.
# They need uv and micromamba, and keep their environments in $PLATFORMS. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
PLATFORMS=${PLATFORMS:-$PWD/build/platforms}
export PYTHONPATH="$PWD"
unset PYTHONDONTWRITEBYTECODE

# What the workflow runs on every system.
PORTABLE=$(sed -n '/PORTABLE: >-/,/^$/p' .github/workflows/ci.yml | grep -o 'tests/[^ ]*')
# The tests of the core. Some of them pass it torch's tensors.
CORE='tests --ignore tests/torch --ignore tests/gpu --ignore tests/bench'

# create NAME CONDA_ARGUMENT...: makes the environment $prefix, unless it exists.
create() {
    prefix=$PLATFORMS/$1
    shift
    [ -d "$prefix" ] || micromamba create --quiet --yes --prefix "$prefix" -c conda-forge "$@"
}

# install UV_ARGUMENT...: installs ringcomm and what the tests need.
install() {
    uv pip install --quiet "$@" . "ml_dtypes>=0.5" "pandas>=2.2.2" "psutil>=6" "pytest>=8.4" \
        "pytest-asyncio>=1.4" "pytest-timeout>=2.3" "etcd3gw>=2.6" "prometheus-client>=0.20"
}
