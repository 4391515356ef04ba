#!/bin/sh
# A shell script as the trial. It reports on the inherited descriptor, as any language can.
#
#   gpusched sweep --sampler grid -p 'level=int(1,9)' --direction minimize -- ./compress.sh {level}
set -eu

size=$(seq 100000 | gzip "-$1" | wc -c)
echo "gzip -$1 leaves $size bytes"
echo "$size" >&"${GPUSCHED_REPORT_FD:-1}"
