"""Prints api/openapi.json: `make openapi`. Parameters come from the route table, replies from operations.py."""

import json
import sys
from typing import Any

from operations import OPERATIONS, Operation
from schemas import BOOLEAN, FILE, NUMBER, SCHEMAS, STRING, Schema, about, by_name, list_of, ref

Route = dict[str, Any]
Field = dict[str, Any]

DESCRIPTION = """\
A call takes parameters and named tensors. Any parameter may be in the query string or in a JSON body, and a small \
tensor may be in the query string too. A body may also be an .npy, .npz or safetensors file, or a table of numbers, \
perhaps gzipped; its format is told from its first bytes. A refused call changes nothing.\
"""

REFUSALS = {
    "4XX": "Refused: 400 wrong parameter or unreadable body, 401, 403, 404, 405, 409 conflict with stored state, "
    "412, 413, 415, 416, 422 unusable values, 429 busy.",
    "503": "The store cannot be reached, or the daemon is stopping or short of memory.",
    "507": "The disk or a quota is full.",
}

IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A retry with the same key, URL and bytes counts once, and gets the first reply.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 255},
}

IDEMPOTENCY_KEEP = {
    "name": "Idempotency-Keep",
    "in": "header",
    "description": "With fact, a reply that describes calibrators is not stored. A retry still counts once, and is "
    "answered from the calibrators as they then are.",
    "schema": {"type": "string", "enum": ["reply", "fact"], "default": "reply"},
}

CONDITIONS = {
    "Range": "One range of bytes, such as bytes=1000- or bytes=-8. One past the end gets 416. Several are ignored.",
    "If-Range": "An ETag. If the file no longer has it, Range is ignored, and all of the new file is sent.",
    "If-Match": "ETags. If the file has none of them, the reply is 412.",
    "If-None-Match": "ETags. If the file has one of them, the reply is 304.",
}

RESUMING_HEADERS = {
    "ETag": "Strong. It is the same on every replica, for as long as what the file is made from stays the same.",
    "Accept-Ranges": "bytes",
    "Content-Range": "Which bytes these are, and the size of the whole file.",
}


class Document:
    def __init__(self, table: dict[str, Any]) -> None:
        self.table = table
        self.paths: dict[str, dict[str, Any]] = {}
        self.components: dict[str, dict[str, Any]] = {
            "schemas": SCHEMAS,
            "parameters": {},
            "requestBodies": {},
            "responses": {},
            "headers": {"X-Request-Id": {"description": "The log repeats it.", "required": True, "schema": STRING}},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "With --token-file."}},
        }

    def share(self, kind: str, name: str, value: Schema) -> Schema:
        """Stores `value` once among the components, and returns a reference to it."""
        known = self.components[kind]
        key, number = name, 1
        while known.setdefault(key, value) != value:
            number += 1
            key = f"{name}_{number}"
        return {"$ref": f"#/components/{kind}/{key}"}

    def schema_of(self, field: Field) -> Schema:
        integer: Schema = {"type": "integer"}
        if field["min"] or field["max"]:
            bounds = {"minimum": field["min"], "maximum": field["max"]}
            integer |= {name: bound for name, bound in bounds.items() if abs(bound) < 2**53}
        kinds: dict[str, Schema] = {
            "bool": BOOLEAN,
            "int": integer,
            "choice": {"type": "string", "enum": field["choices"]},
            "number": NUMBER,
            "text": STRING,
            "session": {"type": "string", "minLength": 1, "maxLength": self.table["max_session_bytes"]},
            "name": {"type": "string", "minLength": 1, "maxLength": self.table["max_name_bytes"]},
            "ints": {"anyOf": [integer, list_of(integer)]},
            "texts": list_of(STRING),
            "tensor": ref("Tensor"),
            "list": list_of(ref("Tensor")),
            "named": by_name(ref("Tensor")),
            "ignored": {},
        }
        schema = kinds[field["type"]]
        if (fallback := field["fallback"]) is None:
            return schema
        if field["type"] == "texts":
            return {**schema, "default": fallback.split(",")}
        return {**schema, "default": fallback if schema.get("type") == "string" else json.loads(fallback)}

    def parameter(self, field: Field, operation: Operation) -> Schema:
        name = field["name"]
        in_path = f"{{{name}}}" in operation.path
        has_body = operation.method in ("post", "put") and not operation.file
        parameter = {"name": name, "in": "path" if in_path else "query", "description": field["help"]}
        parameter["schema"] = self.schema_of(field)
        if field["type"] in ("tensor", "list"):
            parameter["schema"] = {"anyOf": [NUMBER, list_of(NUMBER)]}
        if field["type"] in ("ints", "texts", "tensor", "list"):
            parameter["explode"] = False
        if in_path or (field["required"] and not has_body):
            parameter["required"] = True
        if name in operation.example and (in_path or not has_body):
            parameter["example"] = operation.example[name]
        return self.share("parameters", name, parameter)

    def request_body(self, route: Route, operation: Operation) -> Schema:
        if route["reads_file"]:
            return self.share("requestBodies", operation.name, {"required": True, "content": operation.file})
        fields = [field for field in route["fields"] if f"{{{field['name']}}}" not in route["path"]]
        members = {field["name"]: about(self.schema_of(field), field["help"]) for field in fields}
        schema = {"type": "object", "properties": members, "additionalProperties": False}
        if required := [field["name"] for field in fields if field["required"]]:
            schema["required"] = required
        example = {name: value for name, value in operation.example.items() if name in members}
        forms: Schema = {"application/json": {"schema": schema, "example": example}}
        if any(field["main"] or field["type"] == "named" for field in fields):
            forms["application/octet-stream"] = {
                "schema": about(FILE, "A file of tensors, in any format that is read.")
            }
        return self.share("requestBodies", operation.name, {"content": forms})

    def responses(self, route: Route, operation: Operation) -> Schema:
        def response(name: str, description: str, forms: dict[str, Schema], *own_headers: str) -> Schema:
            content = {media_type: {"schema": schema} for media_type, schema in forms.items()}
            headers = {"X-Request-Id": {"$ref": "#/components/headers/X-Request-Id"}}
            for header in own_headers:
                described = {"description": RESUMING_HEADERS[header], "required": True, "schema": STRING}
                headers[header] = self.share("headers", header, described)
            return self.share("responses", name, {"description": description, "headers": headers, "content": content})

        forms = ({"application/json": operation.reply} if operation.reply else {}) | operation.other_replies
        if route["answers_tensors"]:
            forms |= {"application/x-npy": FILE, "application/x-safetensors": FILE}
        problem = {"application/problem+json": ref("Problem")}
        refusals = {status: response(status, text, problem) for status, text in REFUSALS.items()}
        if not route["resumable"]:
            return {"200": response(operation.name, "Done.", forms), **refusals}
        parts = {media_type: about(FILE, "Some of the file's bytes.") for media_type in forms}
        return {
            "200": response(operation.name, "Done.", forms, "ETag", "Accept-Ranges"),
            "206": response(f"{operation.name}_part", "The bytes that Range asks for.", parts, *RESUMING_HEADERS),
            "304": response("304", "If-None-Match has the file's ETag.", {}, "ETag"),
            **refusals,
        }

    def add(self, route: Route, operation: Operation) -> None:
        in_url = [f for f in route["fields"] if not f["main"] and f["type"] not in ("named", "ignored")]
        parameters = [self.parameter(field, operation) for field in in_url]
        if route["access"] in ("write", "write_if_observing"):
            parameters.append(self.share("parameters", "Idempotency-Key", IDEMPOTENCY_KEY))
            parameters.append(self.share("parameters", "Idempotency-Keep", IDEMPOTENCY_KEEP))
        for name, description in CONDITIONS.items() if route["resumable"] else ():
            header = {"name": name, "in": "header", "description": description, "schema": STRING}
            parameters.append(self.share("parameters", name, header))
        for method in route["methods"]:
            is_alias = method != operation.method
            entry: Schema = {
                "operationId": operation.name + ("_by_put" if is_alias else ""),
                "summary": "The same as POST, for curl -T" if is_alias else route["summary"].rstrip("."),
                "tags": [operation.tag],
                "x-access": route["access"],
                "parameters": parameters,
                "responses": self.responses(route, operation),
            }
            if method in ("post", "put"):
                entry["requestBody"] = self.request_body(route, operation)
            if route["open"]:
                entry["security"] = []
            self.paths.setdefault(route["path"], {})[method] = entry


def generate(table: dict[str, Any]) -> Schema:
    routes = {(route["methods"][0], route["path"]): route for route in table["routes"]}
    if unmatched := routes.keys() ^ {(operation.method, operation.path) for operation in OPERATIONS}:
        raise SystemExit(f"The route table and operations.py must both have: {sorted(unmatched)}")
    document = Document(table)
    for operation in OPERATIONS:
        document.add(routes[operation.method, operation.path], operation)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "quantd",
            "version": table["version"],
            "description": DESCRIPTION,
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "security": [{}, {"token": []}],
        "paths": document.paths,
        "components": document.components,
    }


def render(value: Any, depth: int = 0) -> str:
    """JSON that opens a value over several lines only if it is long."""
    line = json.dumps(value)
    if len(line) <= 150 or not isinstance(value, dict | list):
        return line
    indent = "\n" + " " * (depth + 1)
    if isinstance(value, list):
        return "[" + ",".join(indent + render(item, depth + 1) for item in value) + indent[:-1] + "]"
    members = (f"{indent}{json.dumps(name)}: {render(item, depth + 1)}" for name, item in value.items())
    return "{" + ",".join(members) + indent[:-1] + "}"


if __name__ == "__main__":
    print(render(generate(json.load(sys.stdin))))
