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
# The tool often crashes if it follows XLA's child processes, so it runs in parts of its own.
sanitize() {
  local parts=$1 part jobs=() job status=0
  for ((part = 0; part < parts; part++)); do
    XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_enable_command_buffer=" \
      compute-sanitizer --error-exitcode 1 --report-api-errors no --print-limit 10 \
      --target-processes application-only "${@:3}" \
      "${pytest[@]}" tests/backends/test_kernel_variants*.py -k "$2" --part "$part/$parts" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return $status
}

memcheck() { sanitize 2 "" --tool memcheck --kernel-name kns=sgmm; }
synccheck() { sanitize 2 "" --tool synccheck --kernel-name kns=sgmm; }
racecheck() { sanitize 7 "" --tool racecheck --kernel-name kns=sgmm; }

# It has to see XLA's kernels, which write what ours read. It cannot see bulk stores, and would take
# any read of a Hopper GEMM's result for a read of unwritten memory. So it does not check copies to
# the host, and the layers run on the other GEMMs, with a joined weight: for halves, XLA would
# copy their unwritten dead rows, as it does in the test of the FP8 dispatch.
# CUTLASS's `device_kernel` is left out. It writes tensor maps into fresh scratch with an atomic
# exchange, which counts as a read although the old value is dropped.
initcheck() {
  sanitize 4 "not (layers or dispatch_of) or (joined and not (hopper or blackwell))" \
    --tool initcheck --check-api-memory-access no --kernel-name-exclude kns=device_kernel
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
