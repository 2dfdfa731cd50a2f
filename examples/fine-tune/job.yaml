name: fine-tune
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  train: chats.jsonl
  eval_fraction: 0.1
  sequence_length: 128
training: {epochs: 4, batch_size: 2, eval_every_steps: 10, log_every_steps: 5}
optimizer: {learning_rate: 1e-3, warmup_fraction: 0.1}
