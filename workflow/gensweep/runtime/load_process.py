"""One process of the load client. It stamps and keeps raw bytes, and parses nothing."""

import asyncio
import errno
import gc
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import aiohttp
import uvloop

from gensweep.core import lifetime
from gensweep.runtime.file_limit import raise_file_limit
from gensweep.runtime.http_target import AUTHORIZATION_STATUSES, HttpTarget
from gensweep.runtime.load_messages import EncodedCall, LoadShare, ShareResult, Transcript

LAG_INTERVAL_S = 0.02
KEEPALIVE_S = 4  # most servers close an idle connection after 5 s or more
CLIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)


class Sender:
    """Sends calls over pooled connections, as applications do, and records their responses.

    llama-server closes a connection after a stream without saying so, which fails the next request
    on it. So if the first reuse fails, that request and all later ones get new connections.
    """

    def __init__(self, target: HttpTarget) -> None:
        self.target, self.proxy = target, target.find_proxy()
        self.can_reuse: bool | None = None  # None until a reused connection has worked or failed
        self.saw_http_error = False
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(self._note_reuse)
        pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S)
        self.traced_session = self._create_session(pool, trace)
        self.sessions = {  # by `can_reuse`; tracing is slow, so these have none
            True: self._create_session(pool),
            False: self._create_session(aiohttp.TCPConnector(limit=0, force_close=True)),
        }

    def _create_session(
        self, connector: aiohttp.TCPConnector, *traces: aiohttp.TraceConfig
    ) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            headers=self.target.build_headers(),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=list(traces),
        )

    @staticmethod
    async def _note_reuse(_: object, context: SimpleNamespace, __: object) -> None:
        context.trace_request_ctx["is_reused"] = True

    async def _post(self, call: EncodedCall) -> aiohttp.ClientResponse:
        url = self.target.base_url + call.path
        options: dict[str, Any] = {"data": call.body, "allow_redirects": False, "proxy": self.proxy}
        if self.can_reuse is not None:
            return await self.sessions[self.can_reuse].post(url, **options)
        trace = {"is_reused": False}
        try:
            response = await self.traced_session.post(url, trace_request_ctx=trace, **options)
        except aiohttp.ClientConnectionError:
            if self.can_reuse or not trace["is_reused"]:
                raise
            self.can_reuse = False
            return await self._post(call)
        self.saw_http_error |= not response.ok  # a connection that carried no stream proves nothing
        if trace["is_reused"] and self.can_reuse is None and not self.saw_http_error:
            self.can_reuse = True
        return response

    async def record_response(
        self, call: EncodedCall, transcript: Transcript, start: float
    ) -> None:
        """Fill in `transcript` until the response ends, or exceeds its size limit."""
        remaining_bytes = call.max_response_bytes
        async with await self._post(call) as response:
            transcript.status = response.status
            while block := await response.content.readany():
                transcript.block_times_s.append(time.monotonic() - start)
                transcript.blocks.append(block)
                if (remaining_bytes := remaining_bytes - len(block)) < 0:
                    limit = f"{call.max_response_bytes:,} bytes"
                    transcript.error = f"endless stream: no end after {limit}"
                    return


class ShareRun:
    """One `LoadShare` being run. `start` is a `time.monotonic()` reading."""

    def __init__(self, sender: Sender, share: LoadShare, start: float) -> None:
        self.sender, self.share, self.start = sender, share, start
        self.result = ShareResult()
        self.is_aborted = False
        self.last_answer_s = 0.0

    def read_clock(self) -> float:
        return time.monotonic() - self.start

    async def run(self) -> ShareResult:
        lifetime.consume_continue_signal()
        cpu_start_s = time.process_time()
        monitor = asyncio.create_task(self._monitor_lag())
        await (self._run_closed_loop() if self.share.user_count else self._run_open_loop())
        monitor.cancel()
        self.result.cpu_s = time.process_time() - cpu_start_s
        self.result.was_stopped = lifetime.consume_continue_signal()
        return self.result

    async def _monitor_lag(self) -> None:
        while True:
            due_s = self.read_clock() + LAG_INTERVAL_S
            await asyncio.sleep(LAG_INTERVAL_S)
            # One sample for each interval that has passed, so that a long stall weighs its length.
            lag_s = max(0.0, self.read_clock() - due_s)
            missed_count = int(lag_s / LAG_INTERVAL_S)
            self.result.lags_s += [lag_s - n * LAG_INTERVAL_S for n in range(missed_count + 1)]

    async def _run_closed_loop(self) -> None:
        with self.share.counter_file.open("ab", buffering=0) as counter:

            def take_index() -> int:
                counter.write(b".")  # appending is atomic across processes
                return counter.tell() - 1

            async def run_user() -> None:
                due_s = self.read_clock()
                while not self.is_aborted and (index := take_index()) < len(self.share.calls):
                    due_s = await self._send_request(index, due_s)
                    if due_s >= self.share.max_seconds:
                        return

            async with asyncio.TaskGroup() as users:
                for _ in range(self.share.user_count):
                    users.create_task(run_user())
                    await asyncio.sleep(0)  # or no request leaves until all users have started

    async def _run_open_loop(self) -> None:
        async with asyncio.TaskGroup() as requests:
            for index, due_s in self.share.due_times_s.items():
                if due_s >= self.share.max_seconds or self.is_aborted:
                    break
                await asyncio.sleep(0)
                while (delay_s := due_s - self.read_clock()) > 0:  # timers may fire early
                    await asyncio.sleep(delay_s)
                requests.create_task(self._send_request(index, due_s))

    async def _send_request(self, index: int, due_s: float) -> float:
        """Return when the request ended."""
        transcript = Transcript(index, due_s, self.read_clock())
        self.result.transcripts.append(transcript)
        try:
            async with asyncio.timeout(self.share.timeout_s):
                await self.sender.record_response(self.share.calls[index], transcript, self.start)
            self.last_answer_s = self.read_clock()
        except TimeoutError:
            transcript.error = f"timeout: no complete reply in {self.share.timeout_s:g} s"
            # One timeout is a miss. Two in a row, with no answer between them, are a hang.
            self.is_aborted |= self.read_clock() - self.last_answer_s >= 2 * self.share.timeout_s
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, OSError) and error.errno in CLIENT_ERRNOS:
                self.result.client_error, self.is_aborted = os.strerror(error.errno), True
            kind = "connection failed" if transcript.status is None else "broken stream"
            cause = self.sender.target.summarize_error(error) or type(error).__name__
            transcript.error = f"{kind}: {cause}"
        self.is_aborted |= transcript.status in AUTHORIZATION_STATUSES
        transcript.end_s = self.read_clock()
        return transcript.end_s


async def serve_shares(connection: Connection) -> None:
    """Run shares until the job closes `connection`."""
    sender = Sender(connection.recv())
    connection.send(None)
    while True:
        # In a thread, so that the event loop notices pooled connections that the server closes.
        share = await asyncio.to_thread(connection.recv)
        connection.send(None)
        gc.disable()  # a collection would delay time stamps
        result = await ShareRun(sender, share, connection.recv()).run()
        gc.enable()
        connection.send(result)


if __name__ == "__main__":
    lifetime.set_parent_death_signal(signal.SIGKILL)
    lifetime.record_stops()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise_file_limit()
    gc.freeze()
    try:
        uvloop.run(serve_shares(Connection(int(sys.argv[1]))))
    except (EOFError, BrokenPipeError):
        os._exit(0)
