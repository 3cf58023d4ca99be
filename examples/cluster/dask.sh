#!/bin/sh
#SBATCH --nodes=4 --ntasks-per-node=32 --mem=0
# Merges a job of many hosts on a Dask cluster: sbatch dask.sh FOLDER
file=$PWD/scheduler-$SLURM_JOB_ID.json
dask scheduler --scheduler-file "$file" --no-dashboard &
scheduler=$!
until [ -s "$file" ]; do sleep 1; done
srun dask worker --scheduler-file "$file" --nthreads 1 --memory-limit 0 --no-dashboard &
tracemerge merge "$1" --scheduler "$file"
status=$?
kill $scheduler
exit $status
