# Trains on the pairs of the DPO example, with the objective in simpo.py.
name: own-objective
code: .
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
objective: {kind: "simpo:SimPO", beta: 2.5}
data: {train: ../dpo/pairs.jsonl, eval_fraction: 0.2, sequence_length: 256}
training: {epochs: 2, batch_size: 2, log_every_steps: 1}
optimizer: {learning_rate: 3e-4}
