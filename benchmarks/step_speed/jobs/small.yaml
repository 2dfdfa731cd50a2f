# The model that step speed is measured on. It has 17 million parameters.
model: {family: llama, layers: 6, width: 384, heads: 6, mlp_width: 1024, vocab_size: 8192}
data: {train: builtin:random, sequence_length: 256}
training: {steps: 100, batch_size: 8}
optimizer: {learning_rate: 1e-3}
