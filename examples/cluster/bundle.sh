#!/bin/sh
# Packs tracemerge, all that it needs and a Python into bundle.tar.gz, for a cluster with no network.
# Run it in a clone, on a Linux machine that has micromamba, a network and the cluster's kind of CPU:
#     sh examples/cluster/bundle.sh 2.28
# The argument is the cluster's version of glibc, which `ldd --version` prints there.
set -eu
glibc=${1:-2.28}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/tracemerge

CONDA_OVERRIDE_GLIBC=$glibc micromamba create --yes --quiet --prefix "$bundle/python" --channel conda-forge python=3.11 pip
pip="$bundle/python/bin/python -m pip --quiet"
$pip wheel --no-deps --wheel-dir "$work" .
platforms="--platform manylinux2014_$(uname -m)"
for minor in $(seq 17 "${glibc#*.}"); do
    platforms="$platforms --platform manylinux_2_${minor}_$(uname -m)"
done
# Further packages, such as otf2, may follow the version of glibc.
[ $# -eq 0 ] || shift
$pip download --only-binary :all: $platforms --dest "$bundle/wheels" "$work"/*.whl "$@"
echo "$@" > "$bundle/extras.txt"
cp examples/cluster/install.sh "$bundle"
tar -czf bundle.tar.gz -C "$work" tracemerge
