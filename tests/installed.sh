#!/usr/bin/env bash
# Installs the committed tree as a wheel and from git, each into a new venv outside the checkout, and uses it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH FUNCTRACE_BACKEND
source="git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"

cat > use.py <<'PYTHON'
import sys
from pathlib import Path

import torch

import functrace as ft

package = Path(ft.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
loss = lambda w, x: torch.tanh(x @ w).softmax(1)[:, 0].sum()
args = torch.randn(8, 8), torch.randn(32, 8)
torch.testing.assert_close(ft.jit(ft.grad(loss), backend="cpu")(*args), torch.func.grad(loss)(*args))
assert "<svg" in ft.explain(ft.grad(loss), *args)._repr_html_()
assert "__global__" in ft.explain(ft.grad(loss), *args, backend="cuda").kernels[0].source
torch.testing.assert_close(torch.compile(loss, backend="functrace")(*args), loss(*args))
print(f"{sys.prefix}: a fused gradient, the report, CUDA source and the torch.compile backend all work")
PYTHON

for way in wheel git; do
  "${PYTHON:-python3}" -m venv $way
  target=$source
  if [ $way = wheel ]; then
    $way/bin/pip wheel --quiet --no-deps --wheel-dir dist "$source"
    target=$(echo dist/*.whl)
  fi
  $way/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$target"
  FUNCTRACE_CACHE_DIR=$scratch/$way-kernels $way/bin/python use.py
done
