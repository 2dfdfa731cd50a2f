# One sequence of 8,192 tokens on each of a host's 8 GPUs.
model: {preset: llama3.1-8b}
data: {train: "builtin:random", sequence_length: 8192}
training: {steps: 1000, batch_size: 8, precision: bf16, remat: full}
parallelism:
  mesh: {fsdp: 8}
resources: {accelerator: h100, hosts: 1, devices_per_host: 8}
