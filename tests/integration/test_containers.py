"""A real kube-apiserver takes the chart, and the commands of the chart and of Compose run as local processes."""

import base64
import json
import os
import re
import secrets
import subprocess

import pytest
import yaml

from driving import ROOT, SMALL, free_port, output, request, sets, wait_for

CHART = ROOT / "deploy/helm/kshot"
EVERYTHING = {
    "coordinator": {
        "data": {"persistentVolumeClaim": {"claimName": "sets"}},
        "checkpoints": "s3://bucket/a b",
        "allowHosts": ["kshot.test"],
        "storage": {"className": "fast"},
        "serviceType": "LoadBalancer",
        "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
        "envFrom": [{"secretRef": {"name": "s3"}}],
    },
    "workers": {
        "gpus": 2,
        "autoscaling": {"enabled": True},
        "nodeSelector": {"gpu": "h100"},
        "runtimeClassName": "nvidia",
        "env": [{"name": "CUDA_VISIBLE_DEVICES", "value": "0"}],
        "envFrom": [{"configMapRef": {"name": "gpu"}}],
    },
    "secret": {"existing": "own"},
    "images": {"tag": 2, "pullSecrets": [{"name": "pull"}]},
    "networkPolicy": {"clients": [], "monitoring": []},
}


@pytest.fixture
def kubernetes(background, tmp_path, monkeypatch):
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    background(
        "etcd",
        f"--data-dir={tmp_path}/etcd",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    )
    port, token = free_port(), secrets.token_hex()
    (tmp_path / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    output("kshot", "certificate", f"--state={tmp_path}", "localhost")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    background(
        "kube-apiserver",
        f"--etcd-servers={client}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={tmp_path}/tokens.csv",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://localhost",
        "--service-cluster-ip-range=10.96.0.0/24",
    )
    (tmp_path / "kubeconfig").touch(0o600)
    (tmp_path / "kubeconfig").write_text(
        yaml.dump(
            {
                "clusters": [
                    {
                        "name": "own",
                        "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)},
                    }
                ],
                "users": [{"name": "own", "user": {"token": token}}],
                "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own", "namespace": "lab"}}],
                "current-context": "own",
            }
        )
    )
    for name in ["KUBECONFIG", "KUBECACHEDIR"]:
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    wait_for(
        "the server",
        lambda: subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode == 0,
        120,
    )
    output("kubectl", "create", "namespace", "lab")
    output("kubectl", "label", "namespace", "lab", "pod-security.kubernetes.io/warn=restricted")


def get(kind, name):
    return json.loads(output("kubectl", "get", kind, name, "--output=json"))


class Machine:
    """Stands in for containers: their mount points become folders, and their names and ports those of loopback."""

    def __init__(self, background):
        self.background, self.api = background, free_port()

    def start(self, command, environment, mounts):
        monitor = f"127.0.0.1:{free_port()}"

        def local(text):
            text = re.sub(r"(?<![\w/])/[\w-]+", lambda found: str(mounts.get(found[0], found[0])), text)
            text = text.replace("0.0.0.0:7469", monitor).replace("0.0.0.0:7468", f"127.0.0.1:{self.api}")
            return re.sub(r"^[\w-]*coordinator:7468$", f"localhost:{self.api}", text)

        environment = {name: local(value) for name, value in environment.items()} | {"PATH": os.environ["PATH"]}
        process = self.background(*map(local, command), env=environment)
        process.environment, process.monitor = environment, monitor
        return process

    def assert_a_job_runs(self, coordinator, worker):
        for process in [coordinator, worker]:
            wait_for(
                "readiness", lambda own=process: own.poll() is not None or request(own.monitor, "/readyz")[0] == 200, 60
            )
            assert process.poll() is None, process.log.read_text()
        # As a command that is run inside the coordinator's container.
        submit = ["kshot", "submit", "demo", *sets(*SMALL), "--watch", "--json", f"--coordinator=127.0.0.1:{self.api}"]
        assert json.loads(output(*submit, env=coordinator.environment))["train"]["updates"] == 30


def start_pod(machine, pod, folder):
    [container], volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: folder / mount["name"] for mount in container["volumeMounts"]}
    for path in mounts.values():
        path.mkdir(parents=True, exist_ok=True)
        if secret := volumes.get(path.name, {}).get("secret"):
            data = get("secret", secret["secretName"])["data"]
            for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                (path / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
    process = machine.start(container["command"], {own["name"]: own["value"] for own in container["env"]}, mounts)
    assert {"name": "monitor", "containerPort": 7469, "protocol": "TCP"} in container["ports"]
    process.probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ["startup", "liveness", "readiness"]]
    return process


def test_the_server_takes_the_chart_as_restricted_pods(kubernetes, tmp_path):
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == output("kshot", "--version").split()[1]
    (tmp_path / "everything.yaml").write_text(yaml.dump(EVERYTHING))
    for release, values in [("plain", []), ("a" * 53, [f"--values={tmp_path}/everything.yaml"])]:
        output("helm", "lint", "--strict", CHART, *values)
        rendered = output("helm", "template", release, CHART, *values)
        output("kubectl", "apply", "--validate=strict", "--warnings-as-errors", "--filename=-", input=rendered)

    [container] = get("deployment", "plain-worker")["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1" and "--device=cuda" in container["command"]
    pod = get("deployment", "a" * 40 + "-worker")["spec"]["template"]["spec"]
    assert pod["runtimeClassName"] == "nvidia" and pod["containers"][0]["envFrom"] == EVERYTHING["workers"]["envFrom"]
    assert pod["containers"][0]["env"][-1] == {"name": "CUDA_VISIBLE_DEVICES", "value": "0"}
    scaling = get("horizontalpodautoscaler", "a" * 40 + "-worker")["spec"]["metrics"][0]["external"]
    assert (scaling["metric"]["name"], scaling["target"]["averageValue"]) == ("kshot_runnable_blocks", "2")
    policies = json.loads(output("kubectl", "get", "networkpolicies", "--output=json"))["items"]
    assert len(policies) == 4 and all(rule["from"] for own in policies for rule in own["spec"].get("ingress", []))


def test_the_chart_s_commands_make_a_cluster_that_outlives_an_upgrade(kubernetes, background, tmp_path):
    output("helm", "install", "own", CHART, "--set=workers.gpus=0,coordinator.data.emptyDir.sizeLimit=1Gi")
    machine, pod = Machine(background), get("statefulset", "own-coordinator")["spec"]["template"]["spec"]
    coordinator = start_pod(machine, pod, tmp_path / "coordinator")
    worker = start_pod(machine, get("deployment", "own-worker")["spec"]["template"]["spec"], tmp_path / "worker")
    machine.assert_a_job_runs(coordinator, worker)
    assert all(request(own.monitor, path)[0] == 200 for own in [coordinator, worker] for path in own.probes)
    assert sorted(os.listdir(tmp_path / "worker/secrets")) == ["authority.pem", "worker.token"]
    host = re.search(r"value: \"(.*):7468", output("helm", "get", "manifest", "own"))[1]
    assert get("service", host) and host.encode() in base64.b64decode(
        "".join((tmp_path / "worker/secrets/authority.pem").read_text().splitlines()[1:-1])
    )

    output("helm", "upgrade", "own", CHART, "--reuse-values", "--set=workers.replicas=3")
    coordinator.terminate()
    assert coordinator.wait() == 0
    machine.assert_a_job_runs(start_pod(machine, pod, tmp_path / "coordinator"), worker)
    assert (tmp_path / "coordinator/state/state/jobs/2/result.json").exists()
    assert all(json.loads(line) for own in [coordinator, worker] for line in own.log.read_text().splitlines())


def test_the_compose_file_s_commands_make_a_cluster(background, tmp_path):
    files = [f"--file={ROOT}/deploy/docker/{name}.yaml" for name in ["compose", "compose.gpu"]]
    services, machine = (
        json.loads(output("docker-compose", *files, "config", "--format=json"))["services"],
        Machine(background),
    )

    def start(name):
        mounts = {
            volume["target"]: tmp_path / os.path.basename(volume["source"]) for volume in services[name]["volumes"]
        }
        for folder in mounts.values():
            folder.mkdir(exist_ok=True)
        command = [word.replace("$$", "$") for word in services[name]["command"]]
        return machine.start(command, services[name].get("environment", {}), mounts)

    assert start("secrets").wait() == 0
    made = {file: file.read_bytes() for file in tmp_path.glob("*secrets/*")}
    assert start("secrets").wait() == 0 and made == {file: file.read_bytes() for file in made}
    machine.assert_a_job_runs(start("coordinator"), start("worker"))


def test_an_image_s_build_gets_every_crate():
    members = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1", cwd=ROOT))["packages"]
    kept = (ROOT / "deploy/docker/Dockerfile.dockerignore").read_text().splitlines()
    assert [own["name"] for own in members if f"!{own['manifest_path'].split('/')[-2]}" not in kept] == []
