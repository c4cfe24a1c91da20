#!/usr/bin/env bash
cd "$(dirname "$0")" || exit 1
GPUS=4
cat > ds.json <<EOF
{
  "zero_optimization": {"stage": 2, "overlap_comm": true},
  "bf16": {"enabled": "auto"},
  "train_batch_size": "auto"
}
EOF

train() {
    local rank=$1
    deepspeed --num_gpus=$GPUS --master_port $((29500 + RANDOM % 100)) finetune.py \
        --model_name_or_path llama3-8b --deepspeed ds.json \
        --per_device_train_batch_size 2 --gradient_accumulation_steps 8 \
        --max_seq_length 2048 --bf16 True --gradient_checkpointing \
        --use_peft --lora_r "$rank" --learning_rate 1e-4 --output_dir "out/r$rank"
}
train 16
