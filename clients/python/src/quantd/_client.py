"""The Client class: the connection to a daemon, and the calls that need no session."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _tensors
from ._http import Error, Transport, Unreachable
from ._session import Session
from ._types import Call, Floats, Quantized, QuantizeOptions, SchemeAndRange, Tensor, read_quantized

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_DAY = 24 * 60 * 60


class Client:
    """Calls a daemon over keep-alive connections. Threads may share a Client, and so may processes, by fork or pickle.

    `url` and `token` default to $QUANTD_URL and $QUANTD_TOKEN. `timeout` is the seconds to wait for a reply, or for
    a solve to make progress. A call that finds the daemon down or busy is repeated for `retry_seconds`. `ca_file` holds
    the certificates to trust. Each session id that the client makes up begins with `session_prefix`, which defaults to
    $QUANTD_SESSION_PREFIX.
    """

    _session_prefix = ""  # For a client that an earlier release pickled.

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float = 300,
        retry_seconds: float = 30,
        ca_file: str | os.PathLike[str] | None = None,
        session_prefix: str | None = None,
    ):
        self._session_prefix = os.environ.get("QUANTD_SESSION_PREFIX", "") if session_prefix is None else session_prefix
        self._transport = Transport(
            url or os.environ.get("QUANTD_URL") or "http://127.0.0.1:8080",
            os.environ.get("QUANTD_TOKEN") if token is None else token,
            timeout,
            retry_seconds,
            None if ca_file is None else os.fspath(ca_file),
        )

    def __repr__(self) -> str:
        return f"Client({self._transport.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the open connections. A later call opens a new one."""
        self._transport.close()

    def info(self) -> dict[str, Any]:
        """The daemon's version, kernels and limits."""
        return dict(self._transport.read("/info"))

    def calls(self) -> list[Call]:
        """The solves that are running on the replica that answers."""
        return list(self._transport.read("/calls")["calls"])

    def call(self, path: str, /, **fields: Any) -> dict[str, Any]:
        """Posts to a route that answers with tensors, such as /tf/quantize. Arrays and lists go in the body."""
        key = uuid.uuid4().hex if fields.get("observe") else None
        return _tensors.exchange(self._transport, "POST", path, fields, key)

    def quantize(
        self, tensor: Tensor, /, *, report: bool = False, packed: bool = False, **options: Unpack[QuantizeOptions]
    ) -> Quantized:
        """Quantizes with the range in `options`, or else the tensor's own."""
        flags = {"report": report or None, "packed": packed or None}
        return read_quantized(self.call("/quantize", input=_tensors.as_tensor(tensor), **flags, **options))

    def quantize_activation(self, tensor: Tensor, /, **options: Unpack[SchemeAndRange]) -> Quantized:
        """As `quantize`, but asymmetric unless told otherwise."""
        return read_quantized(self.call("/quantize-activation", input=_tensors.as_tensor(tensor), **options))

    def dequantize(self, codes: Quantized | Tensor, /, **options: Unpack[SchemeAndRange]) -> Floats:
        """Takes what `quantize` returned, or bare codes with their `scale` and scheme."""
        if isinstance(codes, Quantized):
            fields = {"values": codes.values, "scale": codes.scale, "zero_point": codes.zero_point, **codes.scheme}
            fields["global_scale"] = codes.global_scale
        else:
            fields = {"values": _tensors.as_tensor(codes)}
        output: Floats = self.call("/dequantize", **{**fields, **options})["output"]
        return output

    def fake_quantize(self, tensor: Tensor, /, **options: Unpack[SchemeAndRange]) -> Floats:
        """Quantizes and dequantizes in one call."""
        output: Floats = self.call("/fake-quantize", input=_tensors.as_tensor(tensor), **options)["output"]
        return output

    def session(self, id: str) -> Session:
        """A handle for the session `id`. Nothing is sent: the daemon makes a session when it is first written to."""
        return Session(self, id)

    def create_session(self, id: str | None = None, *, ttl_seconds: int | None = None) -> Session:
        """Makes a session that expires `ttl_seconds` after its last use.

        By default a session with an `id` never expires. With no `id`, it gets a random one and expires after a day.
        """
        if id is None:
            return self._create_own_session(uuid.uuid4().hex, _DAY if ttl_seconds is None else ttl_seconds)
        self._transport.write("POST", "/sessions", {"session": id, "ttl_seconds": ttl_seconds})
        return Session(self, id)

    def _create_own_session(self, name: str, ttl_seconds: int) -> Session:
        """Makes a session whose name the user did not choose, and so cannot change to suit a token."""
        try:
            return self.create_session(self._session_prefix + name, ttl_seconds=ttl_seconds)
        except Error as error:
            _, is_scope, globs = error.detail.partition("a session that matches ")
            if error.status != 403 or not is_scope:
                raise
            prefixes = [glob[:-1] for glob in globs.split(",") if re.fullmatch(r"[^*?\[\\]+\*", glob)]
            way_out = (
                f"set QUANTD_SESSION_PREFIX={prefixes[0]}"
                if prefixes
                else "use a token with a glob such as sessions=team-*, and set QUANTD_SESSION_PREFIX=team-"
            )
            detail = f"the client needs a session of its own, and this token reaches only {globs}; {way_out}"
            raise Error(error.status, error.code, detail, error.request_id) from None

    def sessions(self) -> Iterator[Session]:
        """Every session, fetched a page at a time."""
        after = None
        while True:
            page = self._transport.read("/sessions", after=after)
            yield from (Session(self, entry["session"]) for entry in page["sessions"])
            if (after := page["next"]) is None:
                return


@contextlib.contextmanager
def temporary_session(client: Client, ttl_seconds: int | None = None) -> Iterator[Session]:
    """A session that is deleted after the `with` block. If the daemon cannot be reached, it is left to expire."""
    session = client.create_session(ttl_seconds=ttl_seconds)
    is_reachable = True
    try:
        yield session
    except Unreachable:
        is_reachable = False
        raise
    finally:
        # The session expires anyway, so a failure to delete it must not cost the user the result or the real error.
        if is_reachable:
            with contextlib.suppress(Error, Unreachable):
                session.delete()
