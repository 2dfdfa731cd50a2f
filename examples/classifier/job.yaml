name: classifier
task: {entry: "classifier:build"}
code: .
environment: {pip: [equinox]}
training: {steps: 300, batch_size: 64, eval_every_steps: 100}
optimizer: {learning_rate: 0.05}
resources: {accelerator: cpu, hosts: 2, devices_per_host: 2}
