name: fine-tune
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  train: chats.jsonl
  eval_fraction: 0.1
  sequence_length: 128
training:
  epochs: 8
  batch_size: 2
  eval_every_steps: 10
  patience: 3
  sample_prompts: ["What is the capital of Germany?"]
checkpoint: {keep_best: 1}
optimizer: {learning_rate: 1e-3, warmup_fraction: 0.1}
