# Shows that a race runs. It is too small to say who is faster.
model: {family: gpt2, layers: 1, width: 64, heads: 4, vocab_size: 512}
data: {train: builtin:random, sequence_length: 128}
training: {steps: 100, batch_size: 4}
