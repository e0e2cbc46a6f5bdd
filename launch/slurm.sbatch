#!/usr/bin/env bash
# sbatch launch/slurm.sbatch --config RECIPE --output_dir SHARED_FOLDER [--fsdp] [flags]
#
# Ten minutes before the time limit (SIGUSR1), and on pre-emption (SIGTERM), the trainer saves its
# finished steps. The requeued job goes on from that checkpoint. A pre-empted job has only the
# cluster's GraceTime plus KillWait to save, by default 30 seconds: see docs/scaling.md.
#SBATCH --job-name=relora
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -uo pipefail

if [ "$SLURM_NTASKS_PER_NODE" != "$SLURM_GPUS_ON_NODE" ]; then
    echo "error: each GPU needs one task. Give sbatch --ntasks-per-node=$SLURM_GPUS_ON_NODE." >&2
    exit 2
fi
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 20000))
export LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# srun starts the trainers itself. torchrun and `accelerate launch` would kill them 30 seconds after
# a signal, too soon for a large checkpoint.
# Some versions of srun do not inherit --cpus-per-task.
# Single quotes, so that each task fills in its own rank.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS \
    exec python -u train_relora.py --resume_from_checkpoint auto "$@"' trainer "$@" &
step=$!

next=""
trap 'next=requeue; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'next=${next:-end}; scancel --signal=TERM "$SLURM_JOB_ID"' TERM
wait "$step"
status=$?
while kill -0 "$step" 2>/dev/null; do # a trap interrupts the wait
    wait "$step"
    status=$?
done

# When Slurm ends a job, it requeues a pre-empted one itself, and a cancelled one must stay so.
# But GraceTime begins with a signal to the trainers alone, and a job that then exits counts as over.
if [ -z "$next" ] && [[ $(scontrol show job "$SLURM_JOB_ID") == *PreemptTime=[0-9]* ]]; then
    next=requeue
fi
if [ "$next" = requeue ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
