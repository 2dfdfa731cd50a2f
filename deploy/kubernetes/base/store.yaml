# The service's home folder. SQLite needs a block device, not a network file system.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: meshwright-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
