# The identity to which your cloud grants the bucket. KubeRay also lets it scale this cluster,
# but only the autoscaler mounts the token for that.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meshwright-pods
