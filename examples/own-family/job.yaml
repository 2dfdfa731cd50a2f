name: own-family
model: {family: "lfm2:Lfm2", layers: 4, width: 64, heads: 4, kv_heads: 2, attention_layers: [1, 3]}
code: .
data: {train: "builtin:python-docs", sequence_length: 128}
training: {steps: 200, batch_size: 16}
optimizer: {learning_rate: 5e-3, warmup_steps: 20}
resources: {accelerator: cpu, hosts: 2, devices_per_host: 2}
