"""Tasks that run in steps of one kind: pre-training, fine-tuning and forward passes."""
