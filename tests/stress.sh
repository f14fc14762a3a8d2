#!/usr/bin/env bash
# The long checks, for any NVIDIA GPU from Ampere on: thousands of random problems, a soak, and
# every kernel variant under each tool of compute-sanitizer, which comes with the CUDA toolkit.
# They run side by side and leave their logs in LOGS. Arguments choose among them.
set -u
cd "$(dirname "$0")/.."
logs=${LOGS:-$(mktemp -d)}
pytest=(python -P -m pytest -q --tb=short -m "not cpu")

random() {
  "${pytest[@]}" -n "${WORKERS:-4}" --stress tests/test_properties.py tests/test_soak.py
}

# In XLA's pooled memory, a stray access would land in another buffer of the same allocation.
sanitize() {
  local tests=$1 code
  shift
  for _ in 1 2 3; do
    XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_FLAGS=--xla_gpu_enable_command_buffer= \
      compute-sanitizer --error-exitcode 1 --report-api-errors no --print-limit 10 "$@" \
      "${pytest[@]}" tests/test_kernel_variants.py -k "$tests"
    code=$?
    [ $code = 139 ] || break
    echo "compute-sanitizer itself crashed; starting again"
  done
  return $code
}

# Short runs lose less to such a crash.
each_part() {
  local worst=0
  for tests in fp8_products "16_bit or portable $1" widening "quantizer"; do
    sanitize "$tests" "${@:2}" || worst=1
  done
  return $worst
}

memcheck() { each_part "or reused" --tool memcheck --kernel-name kns=sgmm; }
synccheck() { each_part "or reused" --tool synccheck --kernel-name kns=sgmm; }
# It reports the scales in any slot that is freed and filled again; see docs/architecture.md.
racecheck() { each_part "" --tool racecheck --kernel-name kns=sgmm; }
# It has to see XLA's kernels, which write what ours read. It cannot see bulk stores, and would take
# the copy of a product to the host for a read of unwritten memory.
initcheck() { each_part "or reused" --tool initcheck --check-api-memory-access no; }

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
  grep -E "SUMMARY|passed|failed|crashed" "$logs/$check"
done
exit $status
