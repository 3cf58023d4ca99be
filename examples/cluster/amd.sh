#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-task=1 --time=0:30:00
# Records and traces a job on AMD GPUs, and merges it: sbatch amd.sh ./app ARGUMENTS
# Load ROCm's module first. It brings rocprofv3, and sets ROCM_PATH, under which the recorder finds amdsmi.
# Slurm takes each die of an MI250X for a GPU. Ask for both dies of a card, since they share one sensor.
run=run-$SLURM_JOB_ID

srun tracemerge record -o "$run/" -- \
    rocprofv3 --kernel-trace --memory-copy-trace --hip-runtime-trace --marker-trace -d "$run" -- "$@"
status=$?

# What was recorded merges even if the program failed.
tracemerge merge "$run" -o "$run.merged" && exit $status
