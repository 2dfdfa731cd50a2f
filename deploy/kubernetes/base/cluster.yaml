apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: meshwright
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  autoscalerOptions:
    # The first version ignores the labels by which the service asks for a kind of chip.
    version: v2
    idleTimeoutSeconds: 300
    env:
      # Not envFrom, which KubeRay does not pass on to the container in which a worker waits for the head.
      - &ray-token
        name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: {name: meshwright-ray, key: RAY_AUTH_TOKEN}
    securityContext: &container-security
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      object-store-memory: "500000000"
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        # A Ray driver finds its node among the processes that it sees, and talks to it through sockets in /tmp/ray.
        shareProcessNamespace: true
        containers:
          - name: ray
            image: meshwright:cpu
            env: [*ray-token]
            envFrom: &storage
              - secretRef: {name: meshwright-storage}
            securityContext: *container-security
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
            ports:
              - {name: gcs, containerPort: 6379}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
            # KubeRay's own probes need Ray's dashboard, which is not installed.
            startupProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, failureThreshold: 150}
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe:
              exec: {command: [ray, health-check, --address=127.0.0.1:6379]}
              periodSeconds: 30
              timeoutSeconds: 20
              failureThreshold: 4
        initContainers:
          # The autoscaler's pods restart no ordinary container, so the service is a sidecar, which is restarted.
          - name: service
            restartPolicy: Always
            image: meshwright:cpu
            command: [bash, -c]
            args:
              - >-
                until ray health-check --address=127.0.0.1:6379 2>/dev/null; do sleep 2; done;
                exec meshwright serve --host=0.0.0.0 --ray-address=127.0.0.1:6379 --storage="$MESHWRIGHT_STORAGE"
                --tls-cert=/etc/meshwright/tls.crt --tls-key=/etc/meshwright/tls.key
            env:
              - *ray-token
              - {name: MESHWRIGHT_HOME, value: /var/lib/meshwright}
            envFrom:
              - secretRef: {name: meshwright-storage}
              - secretRef: {name: meshwright-tokens}
            securityContext: *container-security
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 2Gi}
            ports:
              - {name: grpc, containerPort: 7450}
              - {name: https, containerPort: 7451}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
              - {name: store, mountPath: /var/lib/meshwright}
              - {name: tls, mountPath: /etc/meshwright, readOnly: true}
            # No startupProbe: the head would wait for it, while the service waits for the head.
            readinessProbe:
              httpGet: &health {scheme: HTTPS, port: 7451, path: /healthz}
              timeoutSeconds: 5
            livenessProbe:
              httpGet: *health
              initialDelaySeconds: 300
              timeoutSeconds: 5
              failureThreshold: 12
        volumes:
          # The name under which KubeRay gives the same folder to the autoscaler.
          - {name: ray-logs, emptyDir: {}}
          - {name: store, persistentVolumeClaim: {claimName: meshwright-store}}
          - {name: tls, secret: {secretName: meshwright-tls, defaultMode: 288}}  # 0440

  workerGroupSpecs:
    - groupName: cpu
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        # One `cpu` host a pod, which uses all of its cores.
        num-cpus: "1"
        node-manager-port: "6380"
        object-store-memory: "500000000"
      template:
        spec:
          securityContext: *pod-security
          automountServiceAccountToken: false
          # The pod's first process then collects those that have lost their parent.
          shareProcessNamespace: true
          containers:
            - name: ray
              image: meshwright:cpu
              env: [*ray-token]
              envFrom: *storage
              securityContext: *container-security
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 2, failureThreshold: 150}
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, timeoutSeconds: 5, failureThreshold: 12}
