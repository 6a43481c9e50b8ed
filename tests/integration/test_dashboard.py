"""Headless Chromium drives the dashboard. The screenshots are left in target/screenshots."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from dashboard import FAST_JOB, MILLION, chromium, long_job, stalled_watchers
from driving import ENDLESS, ROOT, SMALL, add_token, free_port, output, request, sets, wait_for
from processes import Cluster

MARKUP = "</script><img src=x onerror=alert(1)><!--"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It must end with no script error, no breach of the page's policy, and no request to another machine."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, ignore_https_errors=True) as context:
        page, faults = context.new_page(), []
        local = re.compile(r"(blob:)?https?://(127\.0\.0\.1|localhost):|data:|file:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda own: own.type == "error" and "Failed to" not in own.text and faults.append(own.text))
        page.on("request", lambda sent: local.match(sent.url) or faults.append(sent.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
        yield page
        assert not faults


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.get_by_role("button", name="Sign in").click()


def visit(page, cluster, route="", token="admin"):
    page.goto(f"http://{cluster.address}/#/{route}")
    sign_in(page, cluster.secret(token))


def panel(page, title):
    return page.get_by_role("region", name=title)


def shoot(page, name):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways"
    page.screenshot(path=ROOT / f"target/screenshots/{name}.png", full_page=True)


def pixels(chart):
    return chart.locator("canvas").evaluate("(canvas) => canvas.toDataURL()")


def test_a_live_job_from_its_wait_to_its_files(page, cluster):
    job = cluster.submit("demo", "train.updates=700", "eval.every=30", "eval.episodes=50")
    visit(page, cluster)
    expect(panel(page, "Running and waiting")).to_contain_text("no worker is connected")
    cluster.worker(threads=2)
    page.get_by_role("link", name="demo").click()

    expect(panel(page, "A validation episode").locator("img")).to_have_count(5 * (1 + 5))
    assert panel(page, "A validation episode").locator("img").first.evaluate("(image) => image.naturalWidth") == 28
    expect(panel(page, "Accuracy, with")).to_contain_text("validation")
    expect(panel(page, "Where the time goes")).to_contain_text("Computing")
    before = pixels(panel(page, "Loss"))
    wait_for("the chart to move", lambda: pixels(panel(page, "Loss")) != before, 60)
    wait_for("a curve worth looking at", lambda: cluster.done(job) > 150)
    shoot(page, "job")

    page.get_by_role("button", name="Pause").click()
    expect(page.locator(".badge")).to_have_text("paused")
    assert cluster.call("jobs", str(job))["state"] == "paused"
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 27)")
    shoot(page, "job-dark")
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_label("Switch between light and dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    shoot(page, "job-small")

    page.get_by_role("button", name="Resume").click()
    ended = cluster.finished(job)
    expect(page.locator(".tile").first).to_contain_text(f"{100 * ended['result']['test']['accuracy']:.1f}%")
    expect(panel(page, "A test episode")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="result.json").click()
    assert json.loads(download.value.path().read_text()) == ended["result"]
    assert ended["time"]["compute"] > 0.5 * sum(ended["time"].values()) - ended["time"]["queue"]


def test_a_finished_job_links_the_inside_of_its_model(page, cluster):
    cluster.worker(threads=2)
    job = cluster.submit("demo", *SMALL, "train.updates=20", f"name={MARKUP}", "backbone.dropout.kind=log_normal")
    cluster.finished(job)
    add_token(cluster, "guest", "viewer")
    visit(page, cluster, f"jobs/{job}", "guest")
    expect(page.locator(".tiles")).to_contain_text(re.compile("Log-likelihood.*Pruned"))
    expect(page.get_by_role("link", name="Look inside")).to_have_count(0)

    # Its owner has the page made, and then a viewer may see it too.
    for token in ["admin", "guest"]:
        page.get_by_role("button", name="Sign out").click()
        visit(page, cluster, f"jobs/{job}", token)
        page.get_by_role("link", name="Look inside").click()
        inside = page.frame_locator("iframe")
        expect(inside.locator("h1")).to_have_text(f"Inside {MARKUP}")
        expect(inside.locator("h2").last).to_have_text("Accuracy by inner step")
        expect(inside.locator("#inversion img").first).to_have_css("image-rendering", "pixelated")
    shoot(page, "inside")


def test_the_queue_the_workers_and_runs_overlaid(page, cluster):
    doomed, _ = cluster.worker(), cluster.worker()
    for rate in [0.001, 0.01]:
        cluster.finished(cluster.submit("demo", *SMALL, "train.updates=100", f"train.rate={rate}", f"name=rate {rate}"))
    doomed.kill()
    cluster.submit("demo", *ENDLESS, "name=for a card", "resources.gpu=true")
    cluster.submit("demo", *ENDLESS, "name=urgent", "priority=90")
    visit(page, cluster)
    queue = panel(page, "Running and waiting").locator("tbody tr")
    expect(queue).to_contain_text([re.compile("urgent.*running"), re.compile("for a card.*no worker has what")])
    for job in [1, 2]:
        page.get_by_label(f"Compare job {job}").check()
    shoot(page, "jobs")
    page.set_viewport_size({"width": 375, "height": 700})
    shoot(page, "jobs-small")
    page.set_viewport_size({"width": 1280, "height": 900})

    page.get_by_role("link", name="Compare 2 jobs").click()
    expect(panel(page, "Accuracy, with")).to_contain_text(re.compile("1 rate 0.001.*2 rate 0.01"))
    expect(panel(page, "Settings that differ").locator("tbody tr")).to_have_text(["train.rate0.0010.01"])
    shoot(page, "compare")

    cluster.stand_ins(1, "--fault=error", f"--class={cluster.call('workers')[0]['numeric_class']}")
    page.get_by_role("link", name="Workers").click()
    expect(panel(page, "2 connected")).to_contain_text(re.compile(r"1 core.*libtorch.*[1-9]\d%"))
    failure = wait_for("a failure", lambda: max(worker["last_failure"] for worker in cluster.call("workers")))
    expect(panel(page, "2 connected")).to_contain_text(failure)
    expect(panel(page, "Lost without draining")).to_contain_text(f":{doomed.pid}")
    shoot(page, "workers")


def test_each_role_gets_its_own_buttons_and_the_server_enforces_them(page, cluster):
    secrets = {
        name: add_token(cluster, name, role) for name, role in [("a", "submitter"), ("b", "submitter"), ("v", "viewer")]
    }
    output("kshot", "submit", "demo", *sets(*ENDLESS), *cluster.access("a"), cwd=cluster.folder)
    page.goto(f"http://{cluster.address}/#/jobs/1")
    for secret, refusal in [("wrong", "not one of this coordinator's"), (cluster.secret("worker"), "role viewer")]:
        sign_in(page, secret)
        expect(page.locator(".notice")).to_contain_text(refusal)
    for name in "vb":
        sign_in(page, secrets[name])
        expect(page.locator("h1")).to_have_text("demo")
        expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
        assert (
            request(cluster.address, "/api/CancelJob", '{"id": 1}', authorization=f"Bearer {secrets[name]}")[0] == 403
        )
        page.get_by_role("button", name="Sign out").click()
    sign_in(page, secrets["a"])
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".badge")).to_have_text("cancelled")
    output("kshot", "token", "revoke", "a", *cluster.access("admin"), cwd=cluster.folder)
    expect(panel(page, "Sign in")).to_contain_text("revoked")


def test_a_call_needs_a_token_a_known_host_and_no_foreign_origin(cluster):
    token = dict(cluster.bearer())
    cluster.submit("demo", *SMALL)

    def status(method="ListJobs", body="{}", **headers):
        return request(cluster.address, f"/api/{method}", body, **headers)[0]

    assert status(**token) == status(**token, Origin=f"http://{cluster.address}") == 200
    assert status() == 401
    assert status(**token, Origin="http://elsewhere.test") == status(**token, Host="elsewhere.test") == 403
    assert request(cluster.address, "/", Host="elsewhere.test")[0] == 403
    assert status(body="{", **token) == status(body='{"limt": 1}', **token) == status(body="[" * 99999, **token) == 400
    assert status("SubmitJob", **token) == 404
    assert status("FetchOutputs", '{"id": 1, "files": ["../../admin.token"]}', **token) == 404


def test_it_is_served_under_tls_too(page):
    with Cluster("localhost") as cluster:
        page.goto(f"https://localhost:{cluster.address.rpartition(':')[2]}/")
        sign_in(page, cluster.secret("admin"))
        expect(panel(page, "Running and waiting")).to_contain_text("No job is running")


def test_a_run_serves_it_and_leaves_a_report_and_names_stay_text(page, background, tmp_path):
    rows, random = ["path,label,group"], np.random.default_rng(0)
    for number in range(30 * 4):
        label = number // 4
        Image.fromarray(random.integers(8 * label, 8 * label + 20, (16, 16), "uint8")).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{label}{MARKUP},{label}{MARKUP}")
    (tmp_path / "images.csv").write_text("\n".join(rows))
    data = {
        "path": "images.csv",
        "image_size": 16,
        "split": {"fractions": {"train": 0.4, "val": 0.3, "test": 0.3}},
    }
    job = {"name": MARKUP, "data": data, "episodes": {"ways": 2, "queries": 2}, "method": {"protonet": {}},
           "backbone": {"conv4": {"filters": 8}}, "eval": {"every": 20, "episodes": 20}}  # fmt: skip
    (tmp_path / "job.json").write_text(json.dumps(job))
    port, note = free_port(), tmp_path / "live/state/dashboard.url"
    run = background(
        "kshot", "run", "job.json", "--out=live", f"--port={port}", *sets("train.updates=1e9"), cwd=tmp_path
    )
    wait_for("the link", note.exists)
    link = note.read_text().strip()
    page.goto(link)
    page.get_by_role("link", name=MARKUP).click()
    expect(panel(page, "A validation episode")).to_contain_text(MARKUP)
    assert f":{port}/" in page.url and "token" not in page.url and page.title().startswith(MARKUP)
    assert note.stat().st_mode & 0o077 == 0 and link.partition("=")[2] not in run.log.read_text()
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    run.terminate()
    expect(page.locator(".notice")).to_contain_text("does not answer")

    output("kshot", "run", "job.json", "--out=done", *sets("train.updates=60"), cwd=tmp_path)
    (tmp_path / "done/report.html").rename(tmp_path / "alone.html")
    page.goto((tmp_path / "alone.html").as_uri())
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(panel(page, "by held-out group")).to_contain_text(MARKUP)
    expect(panel(page, "A test episode").locator("img")).to_have_count(2 * (1 + 2))
    expect(page.locator("canvas")).to_have_count(4)
    expect(page.locator("img[src=x]")).to_have_count(0)
    shoot(page, "report")


@pytest.mark.parametrize(
    ("kind", "table", "shown"),
    [
        ("active", "active = {budget = 8, rounds = 3}\ntrials.draws = 3", "Accuracy by labels"),
        ("semi_supervised", "trials.shots = 2\n[semi_supervised]", "Scores"),
        ("adapt", "adapt.target = {source = 'glyphs', invert = true, glyphs.classes = 4}", "Scores"),
    ],
)
def test_few_label_jobs_have_reports(page, tmp_path, kind, table, shown):
    (tmp_path / "job.toml").write_text(f"data = {{source = 'glyphs', glyphs.classes = 4}}\n{table}")
    result = json.loads(output("kshot", "run", "job.toml", "--out=out", "--json", cwd=tmp_path))
    page.goto((tmp_path / "out/report.html").as_uri())
    expect(page.locator(".title")).to_contain_text(f"{kind} {result['few_label']['method']}")
    expect(panel(page, shown)).to_be_visible()
    expect(panel(page, "Scores").locator("tbody tr")).to_have_count(len(result["few_label"]["lines"]))
    shoot(page, f"report-{kind}")


def test_a_million_updates_travel_as_a_few_hundred_until_one_zooms(page, cluster, api):
    job = long_job(cluster, api[0], MILLION)
    with page.expect_response("**/GetCurves") as whole:
        visit(page, cluster, f"jobs/{job}")
    steps = [event["step"] for event in whole.value.json()["trained"]]
    assert 250 <= len(steps) <= 500 and steps[0] < 100 and steps[-1] > 0.99 * MILLION

    box = panel(page, "Loss").locator(".u-over").bounding_box()
    with page.expect_response("**/GetCurves") as part:
        page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 50, steps=3)
        page.mouse.up()
    steps = [event["step"] for event in part.value.json()["trained"]]
    assert len(steps) >= 250 and 0.48 * MILLION < steps[0] < steps[-1] < 0.62 * MILLION
    expect(page.get_by_role("button", name="Show all steps")).to_be_visible()


def test_a_job_ends_while_its_watchers_stall_and_they_miss_nothing(cluster, api):
    updates = 10_000
    job = cluster.submit(*FAST_JOB, f"train.updates={updates}")
    with stalled_watchers(cluster, *api, job, 3) as streams:
        cluster.stand_ins(1)
        assert cluster.finished(job)["state"] == "succeeded"
        steps = [item.event.step for item in streams[0] if item.event.HasField("trained")]
    assert steps == list(range(1, updates + 1))
