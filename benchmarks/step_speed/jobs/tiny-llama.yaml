# Shows that a race runs. It is too small to say who is faster.
model: {family: llama, layers: 1, width: 64, heads: 4, kv_heads: 2, vocab_size: 512, tie_embeddings: true}
data: {train: builtin:random, sequence_length: 128}
training: {steps: 100, batch_size: 4}
