#!/bin/sh
# Installs an unpacked bundle where it lies, with no root and no network: sh tracemerge/install.sh
set -eu
here=$(cd "$(dirname "$0")" && pwd)

# A cluster's modules may set these for some other Python.
unset PYTHONPATH PYTHONHOME
"$here/python/bin/python" -m venv --clear "$here/venv"
"$here/venv/bin/python" -I -m pip --isolated --quiet install --no-index --find-links "$here/wheels" \
    tracemerge $(cat "$here/extras.txt")

# With a ._pth file, this Python ignores those two from now on, and they reach only the job.
paths=$("$here/venv/bin/python" -I -c 'import sys; print(*sys.path, sep="\n")')
echo "$paths" > "$here/venv/bin/python._pth"

# Only the command goes on the PATH, so that `python` stays the job's own.
mkdir -p "$here/bin"
ln -sf ../venv/bin/tracemerge "$here/bin/tracemerge"
"$here/bin/tracemerge" --version
echo "Add this to your profile: export PATH=\"$here/bin:\$PATH\""
