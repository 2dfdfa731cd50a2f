# The shape of SmolLM2-135M, with new weights.
model:
  {family: llama, layers: 30, width: 576, heads: 9, kv_heads: 3, mlp_width: 1536, vocab_size: 49152, tie_embeddings: true}
data: {train: builtin:random, sequence_length: 512}
training: {steps: 100, batch_size: 2}
