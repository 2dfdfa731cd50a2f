# One sequence of 8,192 tokens on each of 16 chips.
model: {preset: llama3.1-8b}
data: {train: "builtin:random", sequence_length: 8192}
training: {steps: 1000, batch_size: 16, precision: bf16, remat: full}
parallelism:
  mesh: {fsdp: 16}
resources: {accelerator: v6e, topology: 4x4}
