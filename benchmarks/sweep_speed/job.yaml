# About 0.8M parameters. Ray Tune chooses nothing, so nothing is left open. The rungs are steps 30 and 90.
name: sweep-speed
model: {family: llama, layers: 4, width: 128, heads: 4, mlp_width: 320}
data: {train: "builtin:python-docs", sequence_length: 64, eval_fraction: 0.01}
training: {steps: 270, batch_size: 4, precision: f32, remat: none, eval_every_steps: 30}
optimizer: {warmup_steps: 10}
parallelism: {mesh: {data: 1, fsdp: 1, tensor: 1}}
resources: {accelerator: cpu, hosts: 1, devices_per_host: 1}
