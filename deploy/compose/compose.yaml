# A whole cluster on one machine. Run deploy/make-secrets first.
name: meshwright

x-node: &node
  image: meshwright:cpu
  env_file: [../secrets/ray.env]
  restart: unless-stopped
  init: true
  shm_size: 1gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  head:
    <<: *node
    build: {context: ../.., dockerfile: deploy/images/Dockerfile, target: cpu}
    command: >-
      ray start --block --head --port=6379 --num-cpus=0 --object-store-memory=500000000 --include-dashboard=false
    # No job trains here, so there is no save to wait for.
    environment: {RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "0"}
    volumes: ["ray:/tmp/ray", "storage:/mnt/storage"]
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      start_period: 2m

  worker:
    <<: *node
    pull_policy: never
    command: ray start --block --address=head:6379 --num-cpus=1 --object-store-memory=500000000
    volumes: ["storage:/mnt/storage"]
    deploy: {replicas: 2}
    # The time that a job has to save. Ray's drain must end a little sooner.
    stop_grace_period: 600s
    environment: {RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "570"}
    depends_on:
      head: {condition: service_healthy}
      # The service tells jobs to save, so Compose must stop it after the workers.
      service: {condition: service_started}

  relay:
    <<: *node
    pull_policy: never
    command: meshwright relay --host=0.0.0.0
    # A Ray driver finds its node among the processes that it sees, and talks to it through sockets in /tmp/ray.
    network_mode: service:head
    pid: service:head
    init: false
    volumes: ["ray:/tmp/ray", "storage:/mnt/storage"]
    depends_on:
      head: {condition: service_healthy, restart: true}
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/7452"]
      interval: 10s
      start_period: 2m

  # Jobs can run code in the three above, so this shares no namespace and no volume with them.
  service:
    <<: *node
    pull_policy: never
    command: >-
      meshwright serve --host=0.0.0.0 --relay=head:7452 --storage=/mnt/storage
      --tls-cert=/run/secrets/service.pem --tls-key=/run/secrets/service.key
    volumes: ["home:/var/lib/meshwright"]
    ports: ["127.0.0.1:7450:7450", "127.0.0.1:7451:7451"]
    env_file: [../secrets/ray.env, ../secrets/service.env]
    environment: {MESHWRIGHT_HOME: /var/lib/meshwright}
    secrets: [service.pem, service.key]
    depends_on:
      relay: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import ssl, urllib.request;
          urllib.request.urlopen("https://localhost:7451/healthz",
          context=ssl.create_default_context(cafile="/run/secrets/service.pem"))
      interval: 10s
      start_period: 2m

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [service.pem, view-token]
    ports: ["127.0.0.1:9090:9090"]

volumes:
  home:
  prometheus:
  ray:
  storage:

secrets:
  service.key: {file: ../secrets/service.key}
  service.pem: {file: ../secrets/service.pem}
  view-token: {file: ../secrets/view-token}
