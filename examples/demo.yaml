# A small Llama learns from Python's own documentation, on two CPU hosts with two devices each.
name: demo
model: {family: llama, layers: 2, width: 128, heads: 4}
data:
  train: builtin:python-docs
  eval_fraction: 0.05
  sequence_length: 64
training: {steps: 300, batch_size: 16, eval_every_steps: 100, log_every_steps: 20}
optimizer: {learning_rate: 3e-3, warmup_steps: 20}
parallelism:
  mesh: {fsdp: 2, tensor: 2}
resources: {accelerator: cpu, hosts: 2, devices_per_host: 2}
checkpoint: {every_steps: 100}
