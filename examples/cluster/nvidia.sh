#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-task=1 --time=0:30:00
# Records and traces a job on NVIDIA GPUs, and merges it: sbatch nvidia.sh ./app ARGUMENTS
# Load the module that has nsys first. Its name differs between clusters.
run=run-$SLURM_JOB_ID

srun tracemerge record -o "$run/" -- \
    nsys profile -t cuda,nvtx,mpi --cuda-graph-trace node --export sqlite -o "$run/rank%q{SLURM_PROCID}" "$@"
status=$?

# What was recorded merges even if the program failed.
tracemerge merge "$run" -o "$run.merged" && exit $status
