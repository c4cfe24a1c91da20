#!/bin/bash
#SBATCH --job-name=pretrain
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1          # torchrun starts the rest
#SBATCH --gres=gpu:8
set -euo pipefail
module load cuda/12.8
source ~/miniconda3/etc/profile.d/conda.sh
conda activate megatron
export CUDA_DEVICE_MAX_CONNECTIONS=1

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
SIZE=${1:-8b}
case "$SIZE" in
  8b)  LAYERS=32; HIDDEN=4096; HEADS=32; TP=2 ;;
  70b) LAYERS=80; HIDDEN=8192; HEADS=64; TP=8 ;;
  *)   echo "unknown size $SIZE" >&2; exit 1 ;;
esac
MBS=2
GBS=$(( MBS * SLURM_NNODES * 8 / TP * 4 ))
OUT=/scratch/$USER/run-$(date +%F)

ARGS="--num-layers $LAYERS --hidden-size $HIDDEN --num-attention-heads $HEADS \
      --seq-length 4096 --max-position-embeddings 4096 --vocab-size 128256 \
      --tensor-model-parallel-size $TP --sequence-parallel --use-distributed-optimizer \
      --micro-batch-size $MBS --global-batch-size $GBS --bf16 --lr 3e-4 --save $OUT"
if [ -d "$OUT" ]; then
  ARGS="$ARGS --load $OUT"
fi
export LAUNCHER="python -u -m torch.distributed.run --nproc_per_node 8 --nnodes $SLURM_NNODES \
  --rdzv_endpoint $MASTER_ADDR:6000 --rdzv_backend c10d"
srun --wait=60 --kill-on-bad-exit=1 --jobid $SLURM_JOB_ID \
  bash -c "$LAUNCHER --node_rank \$SLURM_PROCID pretrain_gpt.py $ARGS" 2>&1 | tee -a "$OUT.log"
