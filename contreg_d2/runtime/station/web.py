"""The station's HTTP interface, with its page, its metrics and its OpenAPI description."""

import asyncio
import base64
import hashlib
import hmac
import re
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from inspect import getdoc
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from contreg_d2.errors import UserError
from contreg_d2.files import printable

from .judging import OUTCOMES, Answer, Job, Station, Unrecorded
from .record import Gallery, iso_day, kept_stem

_LONGEST_NAME = 200
_LOCAL = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_PARAMETERS = {
    "part": f"The part's name, of up to {_LONGEST_NAME} characters. It joins the views of several cameras.",
    "camera": "A name that was given to --camera.",
    "wait": "For how many seconds, up to --timeout, to wait for an outcome other than `waiting`.",
    "since": "The first day, in UTC, such as 2030-01-31.",
    "search": "A piece of the part's name.",
    "shown": "The `key` of the last event, if its picture need not be sent again.",
    "id": "A verdict's id.",
}
_FIELDS = {  # of an answer: JSON type and meaning
    "outcome": ("string", "On the part. Let it go on only if this is `pass`."),
    "reason": ("string", "Why it did not pass, unless its defects say so."),
    "part": ("string", "The part's name."),
    "camera": ("string", "The camera's name."),
    "verdict": ("string", "On this image alone, as `contreg predict` gives it, or `error`."),
    "defects": ("array", "Each has a `name`, and a `score`, `bbox` and any mask and sizes as in `predict`."),
    "doubts": ("array", "The ten best detections in the review band."),
    "top_score": (["number", "null"], "The best score of any detection that counts."),
    "suspicion": (["number", "null"], "The joined score, if the rule uses a surface model."),
    "brightness": (["number", "null"], "The upper quartile of the levels, from 0 to 255."),
    "page": (["integer", "null"], "The page of the file that decided, from 1."),
    "id": ("integer", "Of the verdict in the record."),
    "time": ("string", "ISO 8601, in UTC."),
    "file": ("string", "Its name in the watched folder."),
    "image_sha256": ("string", "Of the image file."),
    "model_sha256": (["string", "null"], "Of the .onnx or .pth file."),
    "latency_ms": ("number", "From arrival until the record is written."),
}


class Web:
    """The ASGI application. With a `token`, every request but the health checks must carry it."""

    def __init__(self, station: Station, token: str = "") -> None:
        self._station, self._token, self._in_hand = station, token.encode(), 0
        self._page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        [script] = re.findall(r"<script>(.*)</script>", self._page, re.DOTALL)
        policy = (
            f"default-src 'none'; script-src 'sha256-{_base64(hashlib.sha256(script.encode()).digest())}'; "
            "style-src 'unsafe-inline'; img-src 'self' data:; connect-src 'self'; frame-ancestors 'none'"
        )
        self._page_headers = {"content-security-policy": policy}
        failures = (HTTPException, Unrecorded, Exception)
        self._app = Starlette(exception_handlers=dict.fromkeys(failures, self._refusal))
        for method, path, endpoint, _, _ in self._routes():
            self._app.add_route(path, endpoint, [method])
        self._start_metrics()

    def _routes(self) -> list[tuple[str, str, Callable[..., Any], tuple[str, ...], str]]:
        """Method, path, endpoint, query parameters, and what it answers."""
        json = "application/json"
        return [
            ("POST", "/judge", self.judge, ("part", "camera"), "answer"),
            ("GET", "/parts/{part:path}", self.part, ("wait",), "answer"),
            ("POST", "/reload", self.reload, (), json),
            ("GET", "/v2/health/ready", self.ready, (), json),
            ("GET", "/v2/health/live", self.live, (), json),
            ("GET", "/", self.page, (), "text/html"),
            ("GET", "/status", self.status, ("shown",), json),
            ("GET", "/stopped", self.stopped, ("search",), json),
            ("GET", "/pictures/{id:int}", self.picture, (), "image/jpeg"),
            ("GET", "/verdicts.csv", self.csv, ("since",), "text/csv"),
            ("GET", "/metrics", self.metrics, (), "text/plain"),
            ("GET", "/openapi.json", self.openapi, (), json),
        ]

    def _start_metrics(self) -> None:
        station, own = self._station, prometheus.CollectorRegistry()
        self._registry = own
        prometheus.ProcessCollector(registry=own)
        images = prometheus.Counter("contreg_images", "Recorded images", ["camera", "verdict"], registry=own)
        latency = prometheus.Histogram("contreg_latency_seconds", "From arrival to the record", registry=own)
        self._refused = prometheus.Counter("contreg_refusals", "Refused requests", ["status"], registry=own)
        gauges: dict[tuple[str, str], Callable[[], float]] = {
            ("ready", "Whether it can judge"): lambda: not station.troubles(),
            ("warnings", "Warnings on the page, such as of drift"): lambda: len(station.warnings),
            ("queue", "Requests in hand"): lambda: self._in_hand,
        }
        for (name, meaning), value in gauges.items():
            prometheus.Gauge(f"contreg_{name}", meaning, registry=own).set_function(value)
        for camera in station.cameras:  # a series that starts at 1 shows no increase
            for verdict in set(OUTCOMES) - {"waiting"}:
                images.labels(camera, verdict)

        def count(answer: Answer) -> None:
            images.labels(answer["camera"], answer["verdict"]).inc()
            latency.observe(answer["latency_ms"] / 1000)

        station.on_answer = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_uncached(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] += [
                    (b"cache-control", b"no-store"),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            self._admit(request := Request(scope))
        except HTTPException as error:
            await (await self._refusal(request, error))(scope, receive, send_uncached)
        else:
            await self._app(scope, receive, send_uncached)

    def _admit(self, request: Request) -> None:
        """A foreign page in the operator's browser can reach localhost, even under a name of its own."""
        headers, path = request.headers, request.scope["path"]
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not (self._token or _LOCAL.fullmatch(host)):
            raise HTTPException(403, "without a token, the station answers only as localhost")
        foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and path != "/"
        if foreign or (origin and origin.partition("://")[2] != host):
            raise HTTPException(403, "pages of other sites may not call the station")
        if self._token and not path.startswith("/v2/health/"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            secret = given.encode()
            if scheme.lower() == "basic":  # a browser's, with the token as its password
                with suppress(ValueError):
                    secret = base64.b64decode(given).partition(b":")[2]
            if not hmac.compare_digest(secret, self._token):
                challenge = {"www-authenticate": 'Basic realm="contreg"'}
                raise HTTPException(401, "the token is missing or wrong", challenge)

    async def _refusal(self, request: Request, error: Exception) -> Response:
        """Every failure has an `outcome` too, for a controller that reads nothing else."""
        if not isinstance(error, HTTPException):
            error = HTTPException(507, str(error)) if isinstance(error, Unrecorded) else HTTPException(500)
        self._refused.labels(error.status_code).inc()
        if request.scope["path"] == "/judge" and error.status_code not in (401, 403, 405):
            self._station.show_error(
                error.detail, printable(request.query_params.get("part", "")[:_LONGEST_NAME])
            )
        content = {"outcome": "error", "reason": printable(error.detail)}
        return JSONResponse(content, error.status_code, error.headers)

    async def judge(self, request: Request) -> Response:
        """Judge the image file that is the body. The verdict is on record before it is answered."""
        station, settings = self._station, self._station.settings
        job = Job(station.scratch(), *self._names(request))
        job.deadline = job.arrived + settings.timeout
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "send the file itself as the body, as `curl --data-binary @FILE` does")
        self._require_size(int(request.headers.get("content-length", 0)))
        if self._in_hand >= settings.queue:
            raise HTTPException(429, f"{settings.queue} images are waiting already", {"retry-after": "1"})
        self._in_hand, future = self._in_hand + 1, None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(settings.timeout):
                    await self._receive(request, job)
                    answer = await asyncio.wrap_future(future := station.submit(job))
                    if answer and time.monotonic() <= job.deadline:
                        return JSONResponse(answer, 500 if answer["verdict"] == "error" else 200)
            with suppress(TimeoutError):  # the disk may be what hangs
                await asyncio.wait_for(asyncio.to_thread(station.refuse, job, station.too_late), 1)
            raise HTTPException(504, station.too_late)
        except ClientDisconnect:
            raise HTTPException(400, "the image did not arrive whole") from None
        finally:
            self._in_hand -= 1
            if future:
                future.add_done_callback(lambda _: job.image.unlink(missing_ok=True))
            else:
                job.image.unlink(missing_ok=True)

    def _names(self, request: Request) -> tuple[str, str]:
        query, cameras = request.query_params, self._station.cameras
        if len(query.multi_items()) > len({"part", "camera"}.intersection(query)):
            raise HTTPException(400, "the only parameters are part and camera, each given once")
        part, camera = query.get("part", ""), query.get("camera", cameras[0] * (len(cameras) == 1))
        if camera not in cameras:
            known = f"one of {', '.join(cameras)}" if any(cameras) else "declared with --camera"
            raise HTTPException(400, f"the camera must be {known}")
        # Names that differ only in such characters would become one.
        if len(part) > _LONGEST_NAME or "\ufffd" in printable(part):
            raise HTTPException(400, f"a part's name is printable UTF-8, of up to {_LONGEST_NAME} characters")
        if len(cameras) > 1 and not part:
            raise HTTPException(400, "with several cameras, each image needs its part's name")
        return part, camera

    def _require_size(self, size: int) -> None:
        if size > (limit := self._station.settings.max_megabytes) * 1e6:
            raise HTTPException(413, f"the image is over the limit of {limit:g} MB")

    async def _receive(self, request: Request, job: Job) -> None:
        digest = hashlib.sha256()
        with self._station.storing(), job.image.open("wb") as stream:
            async for chunk in request.stream():
                self._require_size(stream.tell() + len(chunk))
                digest.update(chunk)
                stream.write(chunk)
        job.digest = digest.hexdigest()

    async def part(self, request: Request) -> Response:
        """The outcome of a part whose first image came within --part-seconds. For any other, `waiting`."""
        wait = request.query_params.get("wait", "0")
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", wait):
            raise HTTPException(400, "wait must be a number of seconds")
        end = time.monotonic() + min(float(wait), self._station.settings.timeout)
        while True:  # in a thread, since it looks at the part's files, and a share may hang
            answer = await asyncio.to_thread(self._station.lookup, request.path_params["part"])
            if answer["outcome"] != "waiting" or time.monotonic() >= end:
                return JSONResponse(answer)
            await asyncio.sleep(0.01)

    def reload(self, request: Request) -> Response:
        """Load the models' files again. If any is refused, all the old models go on."""
        try:
            self._station.reload()
        except Exception as error:  # back ends raise many types
            cause = error if isinstance(error, UserError | OSError) else repr(error)
            raise HTTPException(422, f"the old model goes on: {cause}") from error
        return JSONResponse({"models": self._digests()})

    def _digests(self) -> dict[str, str]:
        return {camera: model.digest for camera, model in self._station.models.items()}

    async def ready(self, request: Request) -> Response:
        """Status 200 if the station can judge and record images, and otherwise 503."""
        ready = not self._station.troubles()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def live(self, request: Request) -> Response:
        """Status 200 as long as the process answers."""
        return JSONResponse({"live": True})

    async def page(self, request: Request) -> Response:
        """The operator's page."""
        return Response(self._page, media_type="text/html", headers=self._page_headers)

    def status(self, request: Request) -> Response:
        """The last event with its picture, faults, warnings, the models, and the parts of 12 hours."""
        station, now, last = self._station, datetime.now(UTC), None
        if shown := station.shown:
            age = time.monotonic() - shown.at
            last = shown.answer | {
                "key": repr(shown.at),
                "age": age,
                "old": age > station.settings.part_seconds,
            }
            if request.query_params.get("shown") != last["key"]:
                with suppress(OSError):  # another view's, which is not drawn yet
                    last["picture"] = _base64(shown.picture())
        hours: dict[str, dict[str, int]] = {f"{now - timedelta(hours=n):%Y-%m-%dT%H}": {} for n in range(12)}
        latest = []
        with suppress(OSError, sqlite3.Error):  # the faults say so
            query = "SELECT * FROM counts WHERE hour BETWEEN ? AND ?"
            for hour, outcome, parts in station.record.rows(query, min(hours), max(hours)):
                hours[hour][outcome] = parts
            latest = [
                row[0] for row in station.record.rows("SELECT outcome FROM parts ORDER BY id DESC LIMIT 50")
            ]
        notices = {"faults": station.troubles(), "warnings": [*station.warnings.copy().values()]}
        counts = {"hours": dict(sorted(hours.items())), "latest": latest[::-1]}
        return JSONResponse({"last": last, "models": self._digests()} | notices | counts)

    def stopped(self, request: Request) -> Response:
        """The latest 50 parts that did not pass."""
        return JSONResponse(self._station.record.stopped(request.query_params.get("search", ""), 50))

    def picture(self, request: Request) -> Response:
        """The picture of a stopped image, as long as it is kept."""
        number = min(request.path_params["id"], 2**62)
        with suppress(FileNotFoundError):
            for (digest,) in self._station.record.rows(
                "SELECT image_sha256 FROM verdicts WHERE id = ?", number
            ):
                path = kept_stem(self._station.output, number, digest).with_suffix(Gallery.PICTURE)
                return Response(path.read_bytes(), media_type="image/jpeg")
        raise HTTPException(404, "no picture is kept of this image")

    def csv(self, request: Request) -> Response:
        """The record, with a row for each image."""
        try:
            since = (day := request.query_params.get("since", "")) and iso_day(day)
        except ValueError:
            raise HTTPException(400, "since must be a day such as 2030-01-31") from None
        return StreamingResponse(self._station.record.csv(since), media_type="text/csv")

    def metrics(self, request: Request) -> Response:
        """Metrics for Prometheus."""
        return Response(prometheus.generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    async def openapi(self, request: Request) -> Response:
        """This description."""
        fields = {name: {"type": kind, "description": text} for name, (kind, text) in _FIELDS.items()}
        fields["outcome"]["enum"] = OUTCOMES
        schema = {"type": "object", "required": ["outcome", "reason"], "properties": fields}
        answer = {"application/json": {"schema": {"$ref": "#/components/schemas/Answer"}}}
        refusal = (
            "The outcome is `error`. 400, 415: a wrong request. 401, 403: no access. 413: too large. "
            "422: a refused model. 429: the queue is full. 500: the model failed. 504: too late. "
            "507: the record cannot be written."
        )
        paths: dict[str, Any] = {}
        for method, route, endpoint, query, kind in self._routes():
            path = re.sub(r":\w+", "", route)
            places = dict.fromkeys(query, "query") | dict.fromkeys(re.findall(r"{(\w+)}", path), "path")
            parameters = [
                {"name": name, "in": place, "required": place == "path", "description": _PARAMETERS[name]}
                | {"schema": {"type": "string"}}
                for name, place in places.items()
            ]
            responses = {
                "200": {"description": "Done.", "content": answer if kind == "answer" else {kind: {}}},
                "default": {"description": refusal, "content": answer},
            }
            operation = {"operationId": endpoint.__name__, "summary": getdoc(endpoint)}
            paths[path] = {method.lower(): operation | {"parameters": parameters, "responses": responses}}
        paths["/judge"]["post"]["requestBody"] = {
            "required": True,
            "content": {"application/octet-stream": {}},
        }
        token = {"token": {"type": "http", "scheme": "bearer"}}
        return JSONResponse(
            {
                "openapi": "3.1.0",
                "info": {"title": "contreg_d2 station", "version": "1"},
                "paths": paths,
                "security": [{"token": []}] * bool(self._token),
                "components": {"schemas": {"Answer": schema}, "securitySchemes": token},
            }
        )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
