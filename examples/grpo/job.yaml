# Teaches the model to give the right sum in few words.
name: grpo
code: .
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
objective:
  kind: grpo
  rewards:
    - rewards:correct
    - {entry: "rewards:brief", weight: 0.5}
  group_size: 8
  max_new_tokens: 24
  cut_off_answers: train  # At first most answers run on, and the model should learn not to.
data:
  train: prompts.jsonl
  sequence_length: 48
training:
  steps: 20
  batch_size: 2
  log_every_steps: 1
optimizer: {learning_rate: 5e-4}
