#!/usr/bin/env bash
# The long checks, for any NVIDIA GPU from Ampere on: thousands of random problems, a soak, and
# every kernel variant under each tool of compute-sanitizer, which comes with the CUDA toolkit.
# They run side by side, each in WORKERS processes, and leave their logs in LOGS.
set -u
cd "$(dirname "$0")/.."
python -c 'import jax; jax.devices("cuda")' || exit
logs=${LOGS:-$(mktemp -d)}
pytest=(python -P -m pytest -q --tb=short -m "not cpu" -n "${WORKERS:-2}")
declare -A jobs

"${pytest[@]}" --stress tests/test_properties.py tests/test_soak.py > "$logs/random" 2>&1 &
jobs[random]=$!

for tool in memcheck racecheck synccheck initcheck; do
  # initcheck has to see XLA's kernels too, since they write what ours read.
  only_ours=(--kernel-name kns=sgmm)
  [ "$tool" = initcheck ] && only_ours=()
  # In XLA's pooled memory, a stray access would land in another buffer of the same allocation.
  XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool "$tool" "${only_ours[@]}" \
    --error-exitcode 1 --report-api-errors no --print-limit 20 --show-backtrace no \
    "${pytest[@]}" tests/test_kernel_variants.py > "$logs/$tool" 2>&1 &
  jobs[$tool]=$!
done

status=0
for name in "${!jobs[@]}"; do
  wait "${jobs[$name]}" && verdict=passed || { verdict=FAILED; status=1; }
  echo "$name $verdict; $logs/$name ends:"
  tail -n 2 "$logs/$name"
done
exit $status
