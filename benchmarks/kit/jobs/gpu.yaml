# A Llama with grouped queries learns from Python's own documentation, on every GPU of the machine.
name: kit
model: {family: llama, layers: 4, width: 512, heads: 8, kv_heads: 2}
data: {train: builtin:python-docs, eval_fraction: 0.05, sequence_length: 1024}
training: {steps: 200, batch_size: 16, precision: bf16, log_every_steps: 20}
optimizer: {learning_rate: 1e-3, warmup_steps: 20}
