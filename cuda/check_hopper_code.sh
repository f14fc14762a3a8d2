#!/bin/sh
# Runs an nvcc command, and fails on faults that tests would not show.
kept=$(mktemp -d)
trap 'rm -rf "$kept"' EXIT
report=$("$@" -Xptxas -v --keep --keep-dir "$kept" 2>&1) || { printf '%s\n' "$report" >&2; exit 1; }

# Spills, serialised wgmma and an ignored setmaxnreg (notes C75xx) each cost much of the speed.
printf '%s\n' "$report" | grep -E -B1 'C75[0-9]{2}|[1-9][0-9]* bytes spill' >&2 && exit 1

# These kernels start under PDL, but nearly always late enough that a missing wait would go unnoticed.
awk '/\.entry/ { kernel = $3; waited = 0 }
     /griddepcontrol\.wait/ { waited = 1 }
     /\.global/ && !/prefetch/ && kernel && !waited {
       print kernel " uses global memory before pdl_wait"
       exit 1
     }' "$kept"/*.ptx >&2
