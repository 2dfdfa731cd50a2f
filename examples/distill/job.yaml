# DistilGPT2 learns GPT-2's predictions on Python's own documentation. Its `eval_perplexity` falls.
name: distill
model:
  pretrained: distilbert/distilgpt2
objective:
  kind: distill
  teacher: openai-community/gpt2
  temperature: 2
  next_token_share: 0.5
data:
  train: builtin:python-docs
  eval_fraction: 0.01
  sequence_length: 128
training: {steps: 30, batch_size: 2, eval_every_steps: 10, log_every_steps: 5}
optimizer: {learning_rate: 1e-4, warmup_steps: 3}
