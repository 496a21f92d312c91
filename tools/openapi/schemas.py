"""The shapes of tensors and replies, which the route table does not hold."""

from typing import Any

Schema = dict[str, Any]

BOOLEAN: Schema = {"type": "boolean"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
STRING: Schema = {"type": "string"}
FILE: Schema = {"type": "string", "format": "binary"}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def about(schema: Schema, description: str) -> Schema:
    return {**schema, "description": description}


def nullable(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def by_name(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item}


def record(members: Schema, **optional: Schema) -> Schema:
    """An object that always has `members`. Later versions may add more, so it is not closed."""
    return {"type": "object", "required": list(members), "properties": {**members, **optional}}


NUMBERS = ref("Numbers")
SHAPE = list_of({"type": "integer", "minimum": 0})

SCHEME: Schema = {
    "dtype": STRING,
    "num_bits": INTEGER,
    "unsigned": BOOLEAN,
    "symmetric": BOOLEAN,
    "narrow_range": BOOLEAN,
    "axis": {"anyOf": [INTEGER, list_of(INTEGER), {"type": "null"}]},
    "block_size": {"anyOf": [INTEGER, list_of(INTEGER), {"type": "null"}]},
    "convention": STRING,
}

SCALING_MODE = about(STRING, "For mxfp4 and mxfp8 under torchao.")
GLOBAL_SCALE = about(NUMBER, "For nvfp4, in the convention's own direction.")

PROGRESS: Schema = {
    "batches": INTEGER,
    "count": about(INTEGER, "Elements seen, over all channels."),
    "skipped": about(INTEGER, "NaNs and infinities left out under non_finite=skip."),
    "min": nullable(NUMBERS),
    "max": nullable(NUMBERS),
    "observed_amax": about(nullable(NUMBERS), "The largest magnitude so far."),
}

MOMENTS: Schema = {
    "inputs": about(INTEGER, "For moments: the length of a row."),
    "rows": about(INTEGER, "For moments: how many rows were summed."),
}

SOLVED: Schema = {
    "rows": about(INTEGER, "With a calibrator: how many rows it had seen."),
    "dead_inputs": about(INTEGER, "With a calibrator: how many inputs were always 0."),
    "damping": about(NUMBER, "For gptq: the damping that was used."),
    "signed_scales": about(BOOLEAN, "For gptq: whether scales may be negative."),
}

SIZES: Schema = {"original_bytes": INTEGER, "stored_bytes": INTEGER, "compression_ratio": NUMBER}


def tensors(*names: str) -> Schema:
    return record(dict.fromkeys(names, NUMBERS))


SCHEMAS: dict[str, Schema] = {
    "Numbers": about({"anyOf": [NUMBER, list_of(NUMBERS)]}, "A number, or nested arrays of equal lengths."),
    "KeptValues": about(
        {"anyOf": [NUMBER, BOOLEAN, {"type": "null"}, list_of(ref("KeptValues"))]},
        "A tensor that was stored as it came, so it may hold booleans, and null for a NaN or an infinity.",
    ),
    "Tensor": {
        "anyOf": [NUMBERS, {**record({"data": list_of(NUMBER), "shape": SHAPE}), "additionalProperties": False}],
    },
    "Problem": about(
        record(
            {
                "status": INTEGER,
                "title": STRING,
                "code": about(STRING, "Stable: branch on this."),
                "detail": about(STRING, "The field, the cause and the way out."),
            }
        ),
        "An RFC 9457 problem.",
    ),
    "Report": record(
        {
            "sqnr_db": about(nullable(NUMBER), "Signal to quantization noise; null if nothing was lost."),
            "max_abs": about(nullable(NUMBER), "The largest error."),
            "mse": about(nullable(NUMBER), "The mean squared error."),
            "clipped": about(INTEGER, "Elements beyond the lowest or highest code."),
        },
        output_sqnr_db=about(
            nullable(NUMBER), "For a weight stored with a calibrator: the same ratio for the layer's output."
        ),
    ),
    "Quantized": record(
        {"values": NUMBERS, **SCHEME},
        scale=about(NUMBERS, "Absent for the binary dtype, as is zero_point."),
        zero_point=NUMBERS,
        global_scale=GLOBAL_SCALE,
        scaling_mode=SCALING_MODE,
        packed=BOOLEAN,
        signed_scales=about(BOOLEAN, "Present if scales may be negative."),
        shape=about(SHAPE, "Of the tensor, where values does not show it: packed, or empty in JSON."),
        report=ref("Report"),
    ),
    "Output": record({"output": NUMBERS}, report=ref("Report")),
    "Gradients": record({"input_gradient": NUMBERS}, scale_gradient=NUMBERS, zero_point_gradient=NUMBERS),
    "Progress": record({"session": STRING, "calibrators": by_name(record(PROGRESS, frozen=BOOLEAN, **MOMENTS))}),
    "Calibrator": record(
        {
            "amax": about(nullable(NUMBERS), "The method's threshold; null while the calibrator is empty."),
            "scale": nullable(NUMBERS),
            "zero_point": nullable(NUMBERS),
            **PROGRESS,
            "rank": about(nullable(INTEGER), "Of the latest batch."),
            "frozen": BOOLEAN,
            "method": STRING,
            "track_amax": BOOLEAN,
            "non_finite": STRING,
            **SCHEME,
        },
        session=STRING,
        name=STRING,
        percentile=NUMBER,
        averaging_constant=NUMBER,
        sqnr_db=about(
            nullable(NUMBER),
            "For a histogram: an estimate for its values in this range; null if nothing is lost, or none can be made.",
        ),
        zeroed_share=about(
            nullable(NUMBER),
            "For a histogram: the share of its nonzero values that become 0; null if no estimate can be made.",
        ),
        mean=about(nullable(NUMBERS), "For method=mean: each channel's; null while the calibrator is empty."),
        **MOMENTS,
        amaxs=about(list_of(NUMBERS), "Each batch's amax, with track_amax, unless amaxs=false."),
        histogram=about(
            record({"zeros": INTEGER, "low": list_of(NUMBER), "high": list_of(NUMBER), "counts": list_of(INTEGER)}),
            "The occupied bins, in order, and the zeros, which are in none.",
        ),
    ),
    "Calibrators": record({"session": STRING, "calibrators": by_name(ref("Calibrator"))}),
    "Session": record(
        {
            "session": STRING,
            "calibrator_count": INTEGER,
            "weight_count": INTEGER,
            "stored_bytes": about(INTEGER, "What the session holds, as --max-stored counts it."),
            "receipt_bytes": about(INTEGER, "The part of that which is receipts for Idempotency-Key."),
            "ttl_seconds": about(INTEGER, "0 if it never expires."),
            "created_at": {"type": "string", "format": "date-time"},
            "expires_at": nullable({"type": "string", "format": "date-time"}),
        },
        created=about(BOOLEAN, "Whether this call made it."),
    ),
    "Sessions": record(
        {"sessions": list_of(ref("Session")), "next": about(nullable(STRING), "The next page's `after`, if any.")}
    ),
    "Deleted": record({"session": STRING, "deleted": {"const": True}}, name=STRING),
    "Weight": record(
        {"shape": SHAPE, "original_dtype": STRING, "kept": about(BOOLEAN, "Stored as it came."), **SIZES},
        session=STRING,
        name=STRING,
        scale_dtype=about(STRING, "Present if the upload chose one."),
        linear=about(BOOLEAN, "Present if the upload vouched for it."),
        activations=about(STRING, "Present if the upload chose a mode."),
        **SCHEME,
        global_scale=GLOBAL_SCALE,
        scaling_mode=SCALING_MODE,
        method=STRING,
        **SOLVED,
        report=ref("Report"),
    ),
    "WeightValues": {
        "anyOf": [
            record({"output": ref("KeptValues")}),
            ref("Quantized"),
            record({"values": ref("KeptValues"), "kept": {"const": True}}),
        ]
    },
    "Weights": record({"session": STRING, "weights": by_name(ref("Weight")), **SIZES}),
    "Checkpoint": record(
        {
            "session": STRING,
            "quantized": about(INTEGER, "How many tensors were quantized."),
            "kept": about(INTEGER, "How many were stored as they came."),
            **SCHEME,
            "method": STRING,
            **SIZES,
            "report": ref("Report"),
            "worst": about(list_of(record({"name": STRING, "report": ref("Report")})), "Those that lost most."),
        },
        scaling_mode=SCALING_MODE,
        non_finite=about(list_of(STRING), "The kept tensors that hold a NaN or an infinity. Absent if there are none."),
        **SOLVED,
    ),
    "Call": record(
        {
            "id": about(STRING, "The request's X-Request-Id."),
            "session": STRING,
            "stage": about(STRING, "factoring or rounding."),
            "name": about(STRING, "The calibrator that is being factored, or the weight that is being rounded."),
            "progress": about(NUMBER, "From 0 to 1. It grows for as long as the work goes on."),
            "seconds": about(NUMBER, "Since the work began."),
        }
    ),
    "Status": record({"status": {"const": "ok"}}),
    "Info": record(
        {
            "version": STRING,
            "kernels": STRING,
            "blas": about(STRING, "The kernels that OpenBLAS chose."),
            "threads": INTEGER,
            "store": STRING,
            "limits": about(by_name(nullable(NUMBER)), "A quota that is not set is null."),
        }
    ),
}
