name: denoiser
task: {entry: "denoiser:build", args: {channels: 16}}
code: .
training: {steps: 200, batch_size: 16, eval_every_steps: 100}
optimizer: {learning_rate: 3e-3}
resources: {accelerator: cpu, hosts: 2, devices_per_host: 2}
