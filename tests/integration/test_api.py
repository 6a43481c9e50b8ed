"""Other people's clients and editors, against the API and its schemas."""

import json
import os
import tomllib

import grpc
import jsonschema
import pytest

from driving import ROOT, output

SPEC = {
    "data": {"source": "SOURCE_GLYPHS", "image_size": 16, "glyphs": {"classes": 60}},
    "method": {"protonet": {}},
    "episodes": {"queries": 2},
    "train": {"updates": 5},
    "eval": {"episodes": 10},
}


def test_buf_finds_nothing():
    assert output("buf", "lint", ROOT / "proto") == ""


def test_grpcurl_submits_and_watches_by_reflection(cluster):
    def call(method, request):
        options = ["-plaintext", "-expand-headers", "-H", "authorization: Bearer ${TOKEN}", "-d", json.dumps(request)]
        environment = os.environ | {"TOKEN": cluster.secret("admin")}
        text = output("grpcurl", *options, cluster.address, f"kshot.v1.JobService/{method}", env=environment)
        return json.loads("[" + text.replace("}\n{", "},{") + "]")

    cluster.worker()
    [submitted] = call("SubmitJob", {"spec": SPEC})
    *events, last = call("WatchJob", {"id": submitted["job"]["id"]})
    assert [own["event"]["step"] for own in events if "trained" in own["event"]] == list("12345")
    assert last["ended"]["state"] == "JOB_STATE_SUCCEEDED"


def test_grpcio_submits_watches_and_fetches(cluster, api):
    messages, stubs = api
    service, token = stubs.JobServiceStub(grpc.insecure_channel(cluster.address)), cluster.bearer()
    cluster.worker()
    job = service.SubmitJob(messages.SubmitJobRequest(spec=SPEC), metadata=token).job
    *events, last = service.WatchJob(messages.WatchJobRequest(id=job.id), metadata=token)
    assert [own.event.step for own in events if own.event.HasField("trained")] == [1, 2, 3, 4, 5]
    [file] = service.FetchOutputs(messages.FetchOutputsRequest(id=job.id, files=["result.json"]), metadata=token)
    assert json.loads(file.part.bytes)["test"]["accuracy"] == last.ended.result.test.accuracy > 0
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        service.GetJob(messages.GetJobRequest(id=job.id))


def test_the_schema_takes_every_preset_and_refuses_what_kshot_does(tmp_path):
    schema = json.loads(output("kshot", "schema"))
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    job = SPEC | {"$schema": "kshot.schema.json", "data": SPEC["data"] | {"source": "glyphs"}}
    validator.validate(job)
    (tmp_path / "job.json").write_text(json.dumps(job))
    output("kshot", "run", "job.json", "--out=out", cwd=tmp_path)
    for file in [*ROOT.glob("presets/*.toml"), tmp_path / "out/job.toml"]:
        validator.validate({"data": {}} | tomllib.loads(file.read_text()))

    for wrong in [
        {"train": {"rat": 1}},
        {"train": {"rate": 0}},
        {"episodes": {"ways": 1.5}},
        {"normalization": "batch"},
        {"method": {"maml": {}, "protonet": {}}},
        {"train": {"schedule": {"step": {}}}},
    ]:
        assert not validator.is_valid(job | wrong), wrong
        with pytest.raises(AssertionError, match="error: "):
            output("kshot", "check", "-", input=json.dumps(job | wrong))
    meta_batch = schema["definitions"]["Train"]["properties"]["meta_batch"]
    assert (meta_batch["default"], meta_batch["description"]) == (4, "Episodes in one update.")


@pytest.mark.parametrize(
    ("typed", "offered"), [("wor", ["workers"]), ("run --dev", ["--device"]), ("run --device c", ["cpu", "cuda"])]
)
def test_bash_completes(typed, offered):
    script = f"""source <(kshot completions bash); COMP_WORDS=(kshot {typed}); COMP_CWORD={len(typed.split())}
                 _kshot kshot "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}" """
    assert output("bash", "-c", script).split() == offered
