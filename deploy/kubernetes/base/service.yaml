apiVersion: v1
kind: Service
metadata:
  name: meshwright
spec:
  selector: {ray.io/cluster: meshwright, ray.io/node-type: head}
  ports:
    - {name: grpc, port: 7450}
    - {name: https, port: 7451}
