#!/usr/bin/env bash
# sbatch launch/slurm.sbatch ARGS
#
# Five minutes before the time limit SLURM warns the ranks, which save and exit with 143. The job then puts
# itself back in the queue, and resumes where it stopped.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Without the first option, the other ranks outlive one that fails. Some versions of srun do not inherit the second.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m ds_train "$@"
status=$?
# scancel ends this script too, so a cancelled job never gets here.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
