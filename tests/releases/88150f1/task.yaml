type: finetune
framework: {base: hf, bucket_params: 1.0e+8}
seq_len: 2048
global_batch: 32
zero: 2
freeze_emb: true
