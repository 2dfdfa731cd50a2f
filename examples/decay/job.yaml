name: decay
script: {entry: "decay:main", args: {count: 13}}
code: .
environment: {pip: [diffrax, optimistix]}
resources: {accelerator: cpu, hosts: 2, devices_per_host: 2}
