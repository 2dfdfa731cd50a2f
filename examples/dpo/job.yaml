# Teaches the model to answer with the city alone.
name: dpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
objective: {kind: dpo, beta: 0.1}
data:
  train: pairs.jsonl
  eval_fraction: 0.2
  sequence_length: 256
training:
  epochs: 3
  batch_size: 2
  log_every_steps: 1
  eval_every_steps: 4
  sample_prompts: ["What is the capital of Germany?"]
optimizer: {learning_rate: 1e-3, warmup_fraction: 0.1}
