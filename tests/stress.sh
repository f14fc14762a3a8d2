#!/usr/bin/env bash
# The long checks, for any NVIDIA GPU from Ampere on: thousands of random problems, a soak, and
# every kernel variant under each tool of compute-sanitizer, which comes with the CUDA toolkit.
# They run side by side and leave their logs in LOGS. Arguments choose among them.
set -u
cd "$(dirname "$0")/.."
logs=${LOGS:-$(mktemp -d)}
pytest=(python -P -m pytest -q --tb=short -m "not cpu")

random() {
  "${pytest[@]}" -n "${WORKERS:-4}" --stress tests/ops/test_properties.py tests/backends/test_soak.py
}

# In XLA's pooled memory, a stray access would land in another buffer of the same allocation.
# The tool often crashes if it follows XLA's child processes.
sanitize() {
  XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_FLAGS=--xla_gpu_enable_command_buffer= \
    compute-sanitizer --error-exitcode 1 --report-api-errors no --print-limit 10 \
    --target-processes application-only "${@:2}" \
    "${pytest[@]}" tests/backends/test_kernel_variants.py -k "$1"
}

memcheck() { sanitize "" --tool memcheck --kernel-name kns=sgmm; }
synccheck() { sanitize "" --tool synccheck --kernel-name kns=sgmm; }

# It has to see XLA's kernels, which write what ours read. It cannot see bulk stores, and would take
# any read of a Hopper GEMM's result for a read of unwritten memory. So it does not check copies to
# the host, and the layers run on the portable GEMM, with a joined weight: for halves, XLA would
# copy their unwritten dead rows.
initcheck() { sanitize "not layers or (portable and joined)" --tool initcheck --check-api-memory-access no; }

# By far the slowest, so it runs in parts.
racecheck() {
  local parts=(fp8_gemms upcast portable_gemms wraps layers
    "not (fp8_gemms or upcast or portable_gemms or wraps or layers)")
  local part jobs=() job status=0
  for part in "${parts[@]}"; do
    sanitize "$part" --tool racecheck --kernel-name kns=sgmm &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return $status
}

python -c 'import jax; jax.devices("cuda")' || exit
declare -A jobs
for check in ${@:-random memcheck racecheck synccheck initcheck}; do
  "$check" > "$logs/$check" 2>&1 &
  jobs[$check]=$!
done

status=0
for check in "${!jobs[@]}"; do
  wait "${jobs[$check]}" && verdict=passed || { verdict=FAILED; status=1; }
  echo "$check $verdict; $logs/$check says:"
  grep -E "SUMMARY|passed|failed" "$logs/$check"
done
exit $status
