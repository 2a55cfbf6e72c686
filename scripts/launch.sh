#!/bin/sh
# Runs launch.py with any Python 3.
here=$(dirname "$0")
for python in "$PYTHON" python3 python3.11 python3.12 python3.13 python3.14 python3.15 python \
  "$here/../.venv/bin/python"; do
  "$python" -c 'import venv' </dev/null 2>/dev/null && exec "$python" "$here/launch.py" "$@"
done
echo "needle needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
exit 1
