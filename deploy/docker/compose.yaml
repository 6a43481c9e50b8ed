# A cluster on one machine:
#   docker compose up --detach
#   docker compose exec coordinator kshot submit demo --watch
name: kshot

x-coordinator-image: &coordinator-image
  image: kshot:0.1.0
  build: {context: ../.., dockerfile: deploy/docker/Dockerfile, target: coordinator}

services:
  # Makes the certificate and the tokens once, and gives workers only the two files that they need.
  secrets:
    <<: *coordinator-image
    command:
      - sh
      - -ec
      - |
        umask 077
        cd /secrets
        [ -e certificate.pem ] || kshot certificate --state . coordinator
        for name in admin worker; do
          [ -s $$name.token ] || head -c 48 /dev/urandom | base64 > $$name.token
        done
        cp certificate.pem worker.token /worker-secrets
    volumes: [secrets:/secrets, worker-secrets:/worker-secrets]

  coordinator:
    <<: *coordinator-image
    command: [kshot, coordinator, --state=/volume/state, --secrets=/secrets, --data-root=/data, --listen=0.0.0.0:7468, --monitor=0.0.0.0:7469]
    environment:
      XDG_CACHE_HOME: /volume/cache
      KSHOT_TOKEN_FILE: /secrets/admin.token
      KSHOT_CERTIFICATE: /secrets/certificate.pem
    ports: [127.0.0.1:7468:7468]
    volumes: [state:/volume, secrets:/secrets:ro, "${KSHOT_DATA:-./data}:/data:ro"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    restart: unless-stopped
    stop_grace_period: 2m

  worker:
    image: kshot-worker:0.1.0
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile, target: worker}
    command: [kshot-worker, --monitor=0.0.0.0:7469]
    environment:
      KSHOT_COORDINATOR: coordinator:7468
      KSHOT_TOKEN_FILE: /worker-secrets/worker.token
      KSHOT_CERTIFICATE: /worker-secrets/certificate.pem
    volumes: [worker-secrets:/worker-secrets:ro]
    depends_on: [coordinator]
    restart: unless-stopped
    stop_grace_period: 30s

volumes: {state: {}, secrets: {}, worker-secrets: {}}
