# For one GPU with 80 GB.
model: {preset: llama3.2-1b}
data: {train: builtin:random, sequence_length: 4096}
training: {steps: 100, batch_size: 4}
