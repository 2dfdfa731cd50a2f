# For one GPU with 80 GB.
model: {preset: gpt2-124m}
data: {train: builtin:random, sequence_length: 1024}
training: {steps: 100, batch_size: 64}
