#!/usr/bin/env bash
# sbatch launch/slurm.sbatch --config RECIPE --output_dir SHARED_FOLDER [--fsdp] [flags]
#
# On pre-emption (SIGTERM), and ten minutes before the time limit (SIGUSR1), the trainer saves
# its finished steps. The requeued job goes on from that checkpoint.
#SBATCH --job-name=relora
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -uo pipefail

# The launcher kills its workers 30 seconds after a signal, too soon for a large checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MAIN_HOST

# Some versions of srun do not inherit --cpus-per-task.
# Single quotes, so that each node fills in its own rank.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec accelerate launch --config_file launch/multi_node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN_HOST" \
    --main_process_port $((20000 + SLURM_JOB_ID % 20000)) \
    train_relora.py --resume_from_checkpoint auto "$@"' launch "$@" &
step=$!

stopped=""
trap 'stopped=time; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'stopped=${stopped:-pre-emption}; scancel --signal=TERM "$SLURM_JOB_ID"' TERM
wait "$step"
status=$?
while kill -0 "$step" 2>/dev/null; do # a trap interrupts the wait
    wait "$step"
    status=$?
done

# Slurm requeues a pre-empted job by itself, and a cancelled one must stay cancelled.
if [ "$stopped" = time ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
