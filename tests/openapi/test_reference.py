"""openapi.json against the route table, and the daemon against openapi.json."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import openapi_spec_validator
import safetensors.numpy
from support.daemon import BINARY, ROOT

TEXT = (ROOT / "api" / "openapi.json").read_text()
SPECIFICATION = json.loads(TEXT)


def resolved(item):
    if "$ref" not in item:
        return item
    _, _, kind, name = item["$ref"].split("/")
    return SPECIFICATION["components"][kind][name]


def closed(schema):
    """The specification leaves room for later members. Here a member that it does not name is a fault."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closing = {"additionalProperties": False} if "required" in schema and "properties" in schema else {}
    return {name: closed(item) for name, item in schema.items()} | closing


def check_reply(entry, reply):
    media_type = reply.headers.get_content_type()
    schema = resolved(entry["responses"]["200"])["content"][media_type]["schema"]
    if media_type == "application/json":
        components = {"schemas": SPECIFICATION["components"]["schemas"]}
        jsonschema.validate(reply.json(), closed({**schema, "components": components}))


def test_it_is_what_the_route_table_gives():
    table = subprocess.check_output([BINARY.parent / "tools" / "describe_routes"])
    generated = subprocess.check_output([sys.executable, ROOT / "tools" / "openapi" / "generate.py"], input=table)
    assert generated.decode() == TEXT, "run `make openapi`"


def test_it_is_valid_and_served(quantd):
    openapi_spec_validator.validate(SPECIFICATION)
    assert quantd.get("/openapi.json").json() == SPECIFICATION


def test_every_example_gets_the_reply_described(start_daemon, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "openapi")
    from operations import OPERATIONS

    daemon = start_daemon()
    for method, path in ((operation.method, operation.path) for operation in OPERATIONS):
        entry = SPECIFICATION["paths"][path][method]
        examples = {p["name"]: p["example"] for p in map(resolved, entry["parameters"]) if "example" in p}
        query = {name: value for name, value in examples.items() if f"{{{name}}}" not in path}
        body = resolved(entry.get("requestBody", {})).get("content", {}).get("application/json", {}).get("example")
        if path.endswith("/merge"):
            body = daemon.get("/sessions/demo/export", to="state").ok().body
        check_reply(entry, daemon.call(method.upper(), path.format(**examples), body, **query).ok())


def test_kept_weights_get_the_reply_described(quantd):
    kept = {"flags": np.array([True, False]), "mask": np.float32([0, -np.inf])}
    quantd.post("/sessions/kept/weights", safetensors.numpy.save(kept)).ok()
    entry = SPECIFICATION["paths"]["/sessions/{session}/weights/{name}"]["get"]
    for name in kept:
        for quantized in (False, True):
            check_reply(entry, quantd.get(f"/sessions/kept/weights/{name}", quantized=quantized).ok())


def test_schemathesis_finds_no_fault(start_daemon, tmp_path):
    daemon = start_daemon(store="memory")
    checks = "status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance"
    command = [Path(sys.executable).parent / "schemathesis", "run", f"{daemon.url}/openapi.json", "--seed=1"]
    options = [f"--checks=not_a_server_error,{checks}", "--phases=examples,fuzzing", "--max-examples=15"]
    # PUT shares its route with POST.
    options += ["--exclude-operation-id-regex=_by_put$", "--suppress-health-check=all", "--generation-database=none"]
    result = subprocess.run(command + options, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
