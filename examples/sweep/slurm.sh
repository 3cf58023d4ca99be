#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=4 --gpus-per-node=4 --exclusive --time=2:00:00
#SBATCH --signal=B:TERM@120
# A clock sweep that records every node: sbatch slurm.sh ./app ARGUMENTS
# Slurm sets the clock for each step and puts it back, so it needs no root. Submit it again to go on after a time limit.
# For other node counts, give sbatch --nodes, and then overlay them: tracemerge compare sweep-{1,2,4}-nodes
folder=sweep-$SLURM_JOB_NUM_NODES-nodes

if [ -e "$folder/sweep.json" ]; then
    exec tracemerge sweep --resume "$folder"
fi
exec tracemerge sweep -o "$folder" --vary mhz=900,1110,1305,1410 --max-slowdown 5 \
    --launcher 'srun --gpu-freq={mhz}' -- "$@"
