"""The command `quantd-model`. torch takes seconds to import, so it is imported only once the work can begin."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ._client import Client
from ._http import Error, Unreachable

_NAME = "quantd-model"
_EXTRA_MODULES = {
    "transformers": ("torch", "transformers", "compressed_tensors", "accelerate", "psutil", "greenlet"),
    "onnx": ("onnx", "onnxruntime"),
}
_NOT_FOR_ONNX = ("scheme", "override", "kv_cache", "vllm_only", "group_size", "exclude", "samples", "length", "device")
_SECONDS_TO_CLEAN_UP = 3

Result = tuple[Mapping[str, Any], str]  # The report, and the same as text.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_NAME}: {message}; see {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_NAME, description="Quantize a Hugging Face or ONNX model with a quantd daemon, and measure the result."
    )
    commands = parser.add_subparsers(required=True, metavar="{quantize,compare}")

    def command(name: str, purpose: str, model: str, output: str) -> argparse.ArgumentParser:
        # An abbreviated option that works today would stop working when a similar one is added.
        added = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)
        added.add_argument("model", metavar="MODEL", help=f"the float model: {model}")
        added.add_argument("output", metavar="OUTPUT", help=output)
        return added

    quantize = command(
        "quantize",
        "write a quantized copy of a model, and check that it loads",
        "a folder, a Hugging Face id, or an .onnx file",
        "the folder or the .onnx file to make",
    )
    quantize.set_defaults(run=_quantize)
    add = quantize.add_argument
    add("--scheme", default="W4A16", help="W4A16 (the default), W4A16_ASYM, W8A16, W8A8, FP8, FP8_DYNAMIC, FP8_BLOCK, "
        "NVFP4, NVFP4A16, MXFP4, MXFP4A16, MXFP8 or MXFP8A16; FP8 and NVFP4 need --data")  # fmt: skip
    add("--override", action="append", default=[], metavar="GLOB=SCHEME", help="another scheme for these layers")
    add("--kv-cache", metavar="FP8", help="add the scales for an FP8 KV cache; needs --data")
    add("--vllm-only", action="store_true", help="write even what transformers would load wrongly, without a check")
    add("--group-size", type=int, metavar="N", help="how many weights share a scale (default: chosen to fit the model)")
    add("--exclude", action="append", default=[], metavar="GLOB", help="keep these layers in float; may be repeated")
    add("--tune-seconds", type=float, metavar="N", help="how long to search, for an ONNX model (default: 600)")
    add("--session", metavar="ID", help="a session of the daemon in which to keep the work, to resume or reuse it")
    add("--url", help="the daemon's address (default: $QUANTD_URL, or http://127.0.0.1:8080)")
    add("--no-check", dest="check", action="store_false", help="do not load the result to check and measure it")

    compare = command(
        "compare",
        "measure how far a quantized model is from the float one",
        "a folder, or a Hugging Face id",
        "the quantized model",
    )
    compare.set_defaults(run=_compare)

    for each in (quantize, compare):
        add = each.add_argument
        use = "on which to measure the quality" if each is compare else "from which to choose the codes (GPTQ)"
        use += "" if each is compare else "; for an ONNX model, an .npz file of its inputs"
        tokens = "16,384" if each is compare else "65,536"
        add("--data", metavar="FILE", required=each is compare, help='plain text, or JSON Lines with "text" or '
            f'"messages", {use}')  # fmt: skip
        add("--samples", type=int, metavar="N", help=f"how many samples of the data to use (default: {tokens} tokens)")
        add("--length", type=int, metavar="N", help="the most tokens in a sample (default: 512)")
        add("--device", help="where to run the model, such as cpu or cuda:1")
        add("--trust-remote-code", action="store_true", help="allow the model's own Python code to run")
        add("--json", action="store_true", help="print the report as JSON")
        add("--no-progress", dest="progress", action="store_false", help="show no progress bars")
        add("--traceback", action="store_true", help="show where an error came from, for a bug report")
    return parser


def _shared_options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("data", "samples", "length", "device", "trust_remote_code", "progress")
    return {name: getattr(args, name) for name in names}


def _quantize(args: argparse.Namespace) -> Result:
    if args.tune_seconds is not None:
        raise ValueError("--tune-seconds is only for ONNX models; leave it out")
    _check_daemon(args.url)
    from .transformers import quantize
    from .transformers._text_report import report_text

    names = ("scheme", "group_size", "override", "kv_cache", "vllm_only", "exclude", "session", "check")
    options = {name: getattr(args, name) for name in names}
    with Client(args.url) as client:
        report = quantize(args.model, args.output, client=client, **options, **_shared_options(args))
    return report, report_text(report)


def _quantize_onnx(args: argparse.Namespace) -> Result:
    if args.run is _compare:
        raise ValueError("compare does not take ONNX files; quantize measures the model that it writes")
    defaults = vars(_parser().parse_args(["quantize", "", ""]))
    if given := [name for name in _NOT_FOR_ONNX if getattr(args, name) != defaults[name]]:
        raise ValueError(
            f"--{given[0].replace('_', '-')} is not for ONNX models, which are tuned in int8; leave it out"
        )
    if args.data is None:
        raise ValueError("an ONNX model needs --data: an .npz file with an array of samples for each of its inputs")
    if os.path.lexists(args.output):
        raise ValueError(f"{args.output} exists; name a new file")
    _check_daemon(args.url)
    from .onnx import quantize
    from .onnx._files import read_batches
    from .onnx._report import report_text

    options = {name: getattr(args, name) for name in ("tune_seconds", "session", "check", "progress")}
    with Client(args.url) as client:
        report = quantize(
            args.model, args.output, read_batches(args.model, args.data), tune=True, client=client, **options
        )
    return report, report_text(report)


def _compare(args: argparse.Namespace) -> Result:
    from .transformers import compare
    from .transformers._text_report import comparison_text

    comparison = compare(args.model, args.output, **_shared_options(args))
    return comparison, comparison_text(comparison)


def _check_daemon(url: str | None) -> None:
    """Asks once, because a client would otherwise wait half a minute for a daemon that was never started."""
    with Client(url, timeout=30, retry_seconds=0) as client:
        try:
            client.info()
        except Unreachable as error:
            raise ValueError(f"{error} (`make run` in quantd's source folder starts a daemon)") from error
        except (Error, ValueError, TypeError) as error:
            if isinstance(error, Error) and error.code != "http_error":
                raise
            raise ValueError(
                f"what answers at {client._transport.url} is not quantd; start a daemon on a free port with "
                "`quantd --listen`, and give its address with --url"
            ) from error


def _run(args: argparse.Namespace) -> Result:
    extra = "onnx" if args.model.lower().endswith(".onnx") else "transformers"
    if missing := [name for name in _EXTRA_MODULES[extra] if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"{missing[0]} is not installed; install quantd with its extra, as in "
            f"pip install './clients/python[{extra}]'"
        )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # transformers imports torchao where it is installed, which then warns about kernels that are not used here.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    if not args.progress:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Whatever a library or a model's own code prints must not get into the report. Our warnings are in the report.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result: Result = _quantize_onnx(args) if extra == "onnx" else args.run(args)
    return result


class _Interruption:
    """Turns the signals to stop into KeyboardInterrupt, so that the work cleans up after itself as it unwinds."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deaf_until = 0.0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)
        # Under nohup this one is ignored, and must stay so.
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        # A second Ctrl-C right after the first would cut the cleaning short.
        if time.monotonic() >= self._deaf_until:
            self.signal, self._deaf_until = number, time.monotonic() + _SECONDS_TO_CLEAN_UP
            raise KeyboardInterrupt


def _sentence(error: BaseException) -> str:
    if isinstance(error, Error) and error.status == 401:
        text = "the daemon wants a token; set QUANTD_TOKEN to one from its --token-file"
    elif isinstance(error, Error):
        text = f"the daemon refused: {error}"
    elif isinstance(error, ValueError | OSError):
        text = str(error)
    else:
        text = f"unexpected {type(error).__name__}: {error}; run again with --traceback to see where"
    return " ".join(text.split())


def _say(text: str) -> None:
    print(f"{_NAME}: {text}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    interruption = _Interruption()
    # sys.stderr is replaced while a model runs. This handler keeps the real one, for the threads that wait meanwhile.
    logging.getLogger("quantd").addHandler(logging.StreamHandler(sys.stderr))
    try:
        report, text = _run(args)
        if not report.get("rank"):  # The ranks share one stdout, and only rank 0 knows the result.
            print(json.dumps(report, indent=2) if args.json else text, flush=True)
    except (Exception, KeyboardInterrupt) as error:
        if args.traceback:
            traceback.print_exc()
        # A library may turn the interrupt into an error of its own, so the signal decides and not the exception.
        if interruption.signal is not None:
            _say("interrupted")
            return 128 + interruption.signal
        _say(_sentence(error))
        return 1
    for warning in report["warnings"]:
        _say(f"warning: {warning}")
    return 0
