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
    # About as long as a new node takes to come, so that a job which soon follows another need not wait.
    idleTimeoutSeconds: 300
    env:
      # Not envFrom, which KubeRay does not pass on to the container in which a worker waits for the head.
      - &ray-token
        name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: {name: meshwright-ray, key: RAY_AUTH_TOKEN}
      # Otherwise a pending pod outlasts the job that it was for by up to an hour, and may still get a machine.
      - {name: RAY_AUTOSCALER_PENDING_NODE_IDLE_TIMEOUT_S, value: "300"}
    # Jobs can run code on the head, and with this token they could start a pod that mounts the service's secrets.
    # So only the autoscaler has it, as a user into whose processes they cannot look.
    volumeMounts:
      - {name: kubernetes-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    securityContext:
      runAsUser: 1001
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      object-store-memory: "500000000"
    template:
      metadata:
        # Moving the head would restart every job.
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        serviceAccountName: meshwright-pods
        automountServiceAccountToken: false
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
            env:
              - *ray-token
              # No job trains here, so there is no save to wait for.
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}
              # Jobs are prepared here while no worker runs.
              - &temporary-files {name: TMPDIR, value: /scratch}
              - &meshwright-caches {name: MESHWRIGHT_HOME, value: /scratch/meshwright}
              - &hub-cache {name: HF_HOME, value: /scratch/huggingface}
              - &other-caches {name: XDG_CACHE_HOME, value: /scratch/cache}
              # A cache cannot see a volume's sizeLimit, at which the pod is evicted.
              - &compile-cache-size {name: MESHWRIGHT_COMPILE_CACHE_GB, value: "5"}
              - &pip-environments-size {name: RAY_RUNTIME_ENV_PIP_CACHE_SIZE_GB, value: "2"}
              # Ray's folder would follow TMPDIR, away from where KubeRay's autoscaler looks for it.
              - &ray-folder {name: RAY_TMPDIR, value: /tmp}
            envFrom: &storage
              - secretRef: {name: meshwright-storage}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            resources:
              requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 40Gi}
              limits: {memory: 8Gi}
            ports:
              - {name: gcs, containerPort: 6379}
            volumeMounts: &disks
              - {name: ray-logs, mountPath: /tmp/ray}
              - {name: scratch, mountPath: /scratch}
            # When the cluster is deleted, a worker that finds no head to drain with waits out its grace period.
            lifecycle:
              preStop: {exec: {command: [sleep, "15"]}}
            # KubeRay's own probes need Ray's dashboard, which is not installed.
            startupProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, failureThreshold: 150}
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe:
              exec: {command: [ray, health-check, --address=127.0.0.1:6379]}
              periodSeconds: 30
              timeoutSeconds: 20
              failureThreshold: 4
        initContainers:
          # The autoscaler's pods restart no ordinary container, so the relay is a sidecar, which is restarted.
          - name: relay
            restartPolicy: Always
            image: meshwright:cpu
            command: [bash, -c]
            args:
              - >-
                until ray health-check --address=127.0.0.1:6379 2>/dev/null; do sleep 2; done;
                exec meshwright relay --host=0.0.0.0
            env: [*ray-token]
            envFrom: *storage
            securityContext: *container-security
            resources:
              requests: {cpu: 500m, memory: 2Gi}
              limits: {memory: 2Gi}
            ports:
              - {name: relay, containerPort: 7452}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
            # No startupProbe: the head would wait for it, while the relay waits for the head.
            readinessProbe: {tcpSocket: {port: 7452}}
            livenessProbe: {tcpSocket: {port: 7452}, initialDelaySeconds: 300, timeoutSeconds: 5, failureThreshold: 12}
        volumes:
          # The name under which KubeRay gives the same folder to the autoscaler.
          - &ray-logs {name: ray-logs, emptyDir: {sizeLimit: 8Gi}}
          # The two together fit in the 43 GiB that a GKE node with the default disk has for its pods.
          - &scratch {name: scratch, emptyDir: {sizeLimit: 32Gi}}
          - name: kubernetes-token
            projected:
              sources:
                - serviceAccountToken: {path: token}
                - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}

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
        metadata:
          # Not karpenter.sh/do-not-disrupt, with which a pod gets no SIGTERM at a spot machine's notice.
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          serviceAccountName: meshwright-pods
          # The time that a job has to save. Ray's drain, below, must end a little sooner.
          terminationGracePeriodSeconds: 600
          securityContext: *pod-security
          automountServiceAccountToken: false
          # The pod's first process then collects those that have lost their parent.
          shareProcessNamespace: true
          containers:
            - name: ray
              image: meshwright:cpu
              env:
                - *ray-token
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "570"}
                - *temporary-files
                - *meshwright-caches
                - *hub-cache
                - *other-caches
                - *compile-cache-size
                - *pip-environments-size
                - *ray-folder
              envFrom: *storage
              securityContext: *container-security
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
                limits: {memory: 16Gi}
              volumeMounts: *disks
              # A node that fails a probe cannot drain, so it does not get the time to.
              startupProbe:
                tcpSocket: {port: 6380}
                periodSeconds: 2
                failureThreshold: 150
                terminationGracePeriodSeconds: 30
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe:
                tcpSocket: {port: 6380}
                timeoutSeconds: 5
                failureThreshold: 12
                terminationGracePeriodSeconds: 30
          volumes: [*ray-logs, *scratch]
