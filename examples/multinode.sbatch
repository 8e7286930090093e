#!/bin/bash
# sbatch examples/multinode.sbatch CONFIG DIRECTORY, where all nodes see DIRECTORY and the data.
# A requeued job runs the same command, which resumes.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --requeue
#SBATCH --signal=TERM@120

# By default torchrun kills its processes 30 s after SIGTERM, too soon for a large save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# In Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task from sbatch.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$leader:29500" \
    -m siglip_train run "$1" --out "$2"
