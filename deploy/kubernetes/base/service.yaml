# The service has a pod of its own, since jobs can run code in any pod of Ray's, the head included.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: meshwright-service
spec:
  replicas: 1
  # One service holds the store at a time.
  strategy: {type: Recreate}
  selector:
    matchLabels: &service {app.kubernetes.io/name: meshwright-service}
  template:
    metadata:
      labels: *service
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: meshwright:cpu
          command: [bash, -c]
          args:
            - >-
              until (: </dev/tcp/meshwright-relay/7452) 2>/dev/null; do sleep 2; done;
              exec meshwright serve --host=0.0.0.0 --relay=meshwright-relay:7452 --storage="$MESHWRIGHT_STORAGE"
              --tls-cert=/etc/meshwright/tls.crt --tls-key=/etc/meshwright/tls.key
          env:
            - {name: MESHWRIGHT_HOME, value: /var/lib/meshwright}
          envFrom:
            - secretRef: {name: meshwright-ray}
            - secretRef: {name: meshwright-storage}
            - secretRef: {name: meshwright-tokens}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          ports:
            - {name: grpc, containerPort: 7450}
            - {name: https, containerPort: 7451}
          volumeMounts:
            - {name: store, mountPath: /var/lib/meshwright}
            - {name: tls, mountPath: /etc/meshwright, readOnly: true}
          readinessProbe:
            httpGet: &health {scheme: HTTPS, port: 7451, path: /healthz}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            initialDelaySeconds: 300
            timeoutSeconds: 5
            failureThreshold: 12
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: meshwright-store}}
        - {name: tls, secret: {secretName: meshwright-tls, defaultMode: 288}}  # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: meshwright
spec:
  selector: {app.kubernetes.io/name: meshwright-service}
  ports:
    - {name: grpc, port: 7450}
    - {name: https, port: 7451}
---
apiVersion: v1
kind: Service
metadata:
  name: meshwright-relay
spec:
  selector: {ray.io/cluster: meshwright, ray.io/node-type: head}
  ports:
    - {name: relay, port: 7452}
