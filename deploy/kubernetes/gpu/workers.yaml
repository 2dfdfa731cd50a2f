# Turns the workers into nodes of eight H100s. For other GPUs, change the label, the selector and the count.
- {op: replace, path: /spec/workerGroupSpecs/0/groupName, value: h100}
- op: add
  path: /spec/workerGroupSpecs/0/labels
  # The autoscaler must know the chip before any such node exists.
  value: {ray.io/accelerator-type: H100}
- {op: replace, path: /spec/workerGroupSpecs/0/template/spec/containers/0/image, value: "meshwright:cuda"}
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "64", memory: 512Gi}
    limits: {memory: 512Gi, nvidia.com/gpu: "8"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/nodeSelector
  # NVIDIA's GPU Operator sets this label. GKE has cloud.google.com/gke-accelerator instead.
  value: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
