"""Prometheus, probes, TensorBoard's reader and logs in JSON."""

import json
import re
import signal
from pathlib import Path
from urllib.parse import urlencode

import pandas
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from driving import ENDLESS, ROOT, SMALL, free_port, monitor_of, output, request, sets, wait_for
from processes import Cluster

MONITORING = ROOT / "deploy/monitoring"


def monitored_worker(cluster, *options):
    worker = cluster.start("kshot-worker", "--threads=1", "--monitor=127.0.0.1:0", *options, *cluster.access("worker"))
    return worker, monitor_of(cluster, worker)


def samples(address):
    lines = request(address, "/metrics")[1].splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def test_prometheus_scrapes_a_live_job_and_every_query_has_data(cluster, background, tmp_path):
    targets = {
        "127.0.0.1:7469": monitor_of(cluster, cluster.coordinator),
        "127.0.0.1:7470": monitored_worker(cluster)[1],
    }
    settings = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    settings |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(MONITORING / "alerts.yml")]}
    for job in settings["scrape_configs"]:
        job["static_configs"][0]["targets"] = [targets[own] for own in job["static_configs"][0]["targets"]]
    (tmp_path / "prometheus.yml").write_text(yaml.dump(settings))
    address = f"127.0.0.1:{free_port()}"
    background(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
        cwd=tmp_path,
    )
    cluster.submit("demo", *ENDLESS)

    def values(query):
        query = query.replace("$coordinator", ".*").replace("$__rate_interval", "20s")
        status, text = request(address, f"/api/v1/query?{urlencode({'query': query})}")
        assert status != 400, text
        return [float(own["value"][1]) for own in json.loads(text)["data"]["result"]] if status == 200 else []

    wait_for("a few scrapes", lambda: values("count(count_over_time(up[1m]) > 4) == 2 and min(up) == 1"), 120)
    assert values("rate(kshot_episodes_total[20s])")[0] > 0
    assert values('kshot_jobs{state="running"}') == values("kshot_worker_connected") == [1]
    assert values("kshot_runnable_blocks") == [8]

    dashboard = json.loads((MONITORING / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries.append(re.fullmatch(r"label_values\((\w+), instance\)", dashboard["templating"]["list"][1]["query"])[1])
    # An alert on a misspelt series would never fire.
    for rule in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]:
        queries += re.findall(r"kshot_\w+(?:\{.*?\})?", rule["expr"])
    assert len(queries) > 30
    assert [query for query in queries if not any(value == value for value in values(query))] == []


def test_promtool_tests_every_alert():
    output("promtool", "check", "config", MONITORING / "prometheus.yml")
    output("promtool", "test", "rules", MONITORING / "alerts.test.yml")
    defined = re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    assert [name for name in defined if f'alertname="{name}"' not in (MONITORING / "alerts.test.yml").read_text()] == []


def test_the_series_never_grow_name_nobody_and_are_documented(cluster):
    addresses = [monitor_of(cluster, cluster.coordinator), monitored_worker(cluster)[1]]
    before = [samples(address).keys() for address in addresses]
    for number in range(3):
        cluster.finished(cluster.submit("demo", *SMALL, f"name=private{number}"))
    after = [samples(address) for address in addresses]
    assert [own.keys() for own in after] == before
    assert after[0]['kshot_jobs_ended_total{state="succeeded"}'] == 3
    assert after[0]["kshot_episodes_total"] == 3 * 30 * 8
    assert after[0]['kshot_attempts_total{outcome="succeeded"}'] == after[1]['kshot_worker_tasks_total{outcome="done"}']
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = {re.sub(r"(_bucket|_sum|_count)?(\{.*)?$", "", name) for own in after for name in own}
    assert [name for name in names if f"`{name}" not in manual] == []


def test_a_worker_is_ready_only_while_it_has_a_coordinator(cluster):
    worker, address = monitored_worker(cluster)
    own = monitor_of(cluster, cluster.coordinator)
    assert request(own, "/healthz") == request(own, "/readyz") == (200, "ok")
    wait_for("readiness", lambda: request(address, "/readyz")[0] == 200, 60)
    cluster.coordinator.kill()
    wait_for("the loss to show", lambda: request(address, "/readyz") == (503, "it has not joined a coordinator"), 60)
    assert request(address, "/healthz")[0] == 200
    cluster.kill_and_restart_coordinator()
    wait_for("readiness", lambda: request(address, "/readyz")[0] == 200, 60)

    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert samples(monitor_of(cluster, cluster.coordinator))["kshot_workers_lost_total"] == 0


def test_tensorboard_reads_each_step_once_through_a_crash(cluster):
    cluster.worker()
    job = cluster.submit("demo", *SMALL, "train.updates=1500", "eval.every=500", "train.checkpoint_seconds=0.3")
    folder = cluster.folder / f"state/jobs/{job}"
    wait_for("a file while it runs", lambda: list(folder.glob("events.out.tfevents.*")))
    cluster.done(job)
    cluster.kill_and_restart_coordinator()
    result = cluster.finished(job)["result"]

    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    table = pandas.read_csv(folder / "metrics.csv")
    losses, validations = reader.Scalars("train/loss"), reader.Scalars("validation/accuracy")
    assert [point.step for point in losses] == list(range(1, 1501))
    assert [point.value for point in losses] == pytest.approx(table[table.phase == "train"].loss.tolist())
    assert [point.step for point in validations] == [500, 1000, 1500]
    assert max(point.value for point in validations) == pytest.approx(result["validation"]["accuracy"])
    assert {"train/accuracy", "train/rate", "train/episodes_per_second"} <= set(reader.Tags()["scalars"])


def test_both_sides_log_a_task_under_the_same_span(monkeypatch):
    monkeypatch.setenv("KSHOT_LOG", "info,kshot_coordinator=debug,kshot_worker=debug")
    with Cluster() as cluster:
        monkeypatch.setenv("KSHOT_LOG_FORMAT", "json")
        cluster.coordinator.kill()
        cluster.coordinator.wait()
        coordinator = cluster.start("kshot", "coordinator", "--state=state", f"--listen={cluster.address}")
        wait_for("the coordinator", lambda: "listening" in cluster.log(coordinator))
        worker = cluster.worker()
        job = cluster.finished(cluster.submit("demo", *SMALL))["id"]

        def spans(process, message):
            events = map(json.loads, cluster.log(process).splitlines())
            return sorted(
                (event["span"] for event in events if event["message"] == message), key=lambda own: own["task"]
            )

        sent = spans(coordinator, "sent")
        assert sent == spans(worker, "computed") == spans(coordinator, "reported")
        assert {span["update"] for span in sent} >= {0, 1, 10, 20, 30}
        assert {(span["job"], span["worker"]) for span in sent} == {(job, cluster.listed(worker)["name"])}


def test_a_run_logs_nothing_but_json_when_asked(background, tmp_path):
    for more, last in [((), "INFO"), (("train.rat=1",), "ERROR")]:
        run = background(
            "sh",
            "-c",
            '"$@" > /dev/null',
            "-",
            "kshot",
            "run",
            "demo",
            "--out=out",
            "--log-format=json",
            *sets(*SMALL, *more),
            cwd=tmp_path,
        )
        run.wait()
        assert [json.loads(line) for line in run.log.read_text().splitlines()][-1]["level"] == last


def test_a_worker_does_not_fetch_the_state_that_its_own_stretch_returned(cluster):
    monitor = monitored_worker(cluster)[1]

    def count_fetched_bytes(updates):
        """Validating every 4 updates gives each stretch the minimum length, whatever the machine's speed."""
        before = samples(monitor).get("kshot_worker_fetched_bytes_total", 0)
        job = cluster.finished(
            cluster.submit("demo", *SMALL, f"seed={updates}", f"train.updates={updates}", "eval.every=4")
        )
        return samples(monitor)["kshot_worker_fetched_bytes_total"] - before, job

    # The first job also fetches the images.
    count_fetched_bytes(1)
    fetched_bytes, job = count_fetched_bytes(800)
    # Without the cache, each of the 200 stretches would fetch three times the weights.
    assert 0 < fetched_bytes < 200 * Path(job["output"], "model.safetensors").stat().st_size
