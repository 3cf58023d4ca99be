#!/bin/sh
# Installs an unpacked bundle where it lies, with no root and no network: sh tracemerge/install.sh
set -eu
here=$(cd "$(dirname "$0")" && pwd)

# A cluster's modules may set these for some other Python.
unset PYTHONPATH PYTHONHOME
"$here/python/bin/python" -m venv --clear "$here/venv"
"$here/venv/bin/python" -I -m pip --isolated --quiet install --no-index --find-links "$here/wheels" \
    tracemerge $(cat "$here/extras.txt")

# Only the command goes on the PATH, so that `python` stays the job's own. With -I, those two reach only the job.
mkdir -p "$here/bin"
printf '#!/bin/sh\nexec "%s" -I -m tracemerge "$@"\n' "$here/venv/bin/python" > "$here/bin/tracemerge"
chmod +x "$here/bin/tracemerge"
"$here/bin/tracemerge" --version
echo "Add this to your profile: export PATH=\"$here/bin:\$PATH\""
