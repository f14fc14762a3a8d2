#!/usr/bin/env bash
# The long checks, for any NVIDIA GPU from Ampere on: thousands of random problems, a soak, and
# every kernel variant under each tool of compute-sanitizer, which comes with the CUDA toolkit.
set -u
cd "$(dirname "$0")/.."
python -c 'import jax; jax.devices("cuda")' || exit
status=0
run() { "$@" || status=1; }
pytest=(python -P -m pytest -q -m "not cpu" -n "${WORKERS:-4}")

run "${pytest[@]}" --stress tests/test_properties.py tests/test_soak.py

# With XLA's pooled allocator, a stray access would land in another buffer of the same allocation.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
for tool in memcheck racecheck synccheck initcheck; do
  echo "compute-sanitizer $tool"
  # initcheck has to see XLA's kernels too, since they write what ours read.
  only_ours=(--kernel-name kns=sgmm)
  [ "$tool" = initcheck ] && only_ours=()
  run compute-sanitizer --tool "$tool" "${only_ours[@]}" --error-exitcode 1 --print-limit 5 \
    --report-api-errors no "${pytest[@]}" tests/test_kernel_variants.py
done
exit $status
