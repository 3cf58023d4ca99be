#!/bin/sh
# tracemerge record -- sh job.sh
set -e
tracemerge mark start job
for stage in prepare solve; do
  tracemerge mark start $stage
  sleep 0.2 # your program
  tracemerge mark stop
done
tracemerge mark stop
