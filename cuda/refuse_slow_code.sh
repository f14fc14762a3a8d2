#!/bin/sh
# Runs an nvcc command, and fails if ptxas spilled registers, serialised wgmma or ignored setmaxnreg
# (notes C75xx). Each silently costs a Hopper kernel much of its speed.
report=$("$@" -Xptxas -v 2>&1) || { printf '%s\n' "$report" >&2; exit 1; }
! printf '%s\n' "$report" | grep -E -B1 'C75[0-9]{2}|[1-9][0-9]* bytes spill' >&2
