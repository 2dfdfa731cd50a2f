# Your site. Choose base, gpu or gke-tpu, and name the images as you pushed them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
images:
  - {name: meshwright, newName: registry.example.com/meshwright}
