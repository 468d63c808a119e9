"""A stand-in for a paid service, on loopback. It keeps the bill, and may hold its callers to a rate."""

import asyncio
import json
import threading
import time
from collections import Counter
from urllib.parse import parse_qsl, urlsplit


class Service:
    """`GET /?id=..&seconds=..` answers after that long. `refuse=N` has the first N requests for that id throttled."""

    def __init__(self, rate=None, retry_after=1):
        self.rate, self.retry_after = rate, retry_after
        self.paid, self.refused, self.times = Counter(), Counter(), []
        self.in_flight = self.most_in_flight = 0
        self._tokens, self._filled = rate or 0, time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=8192))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    def _admits(self):
        """A bucket that holds one second's worth."""
        now = time.monotonic()
        self._tokens, self._filled = min(self.rate, self._tokens + (now - self._filled) * self.rate), now
        self._tokens -= (is_admitted := self._tokens >= 1)
        return is_admitted

    async def _serve(self, reader, writer):
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                body = await reader.readexactly(
                    int(head.lower().partition("content-length:")[2].partition("\r")[0] or 0)
                )
                query = dict(parse_qsl(urlsplit(head.split()[1]).query)) or {"id": json.loads(body)["model"]}
                status, answer = await self._answer(
                    query["id"], float(query.get("seconds", 0)), int(query.get("refuse", 0))
                )
                headers = f"Retry-After: {self.retry_after}\r\nContent-Length: {len(answer)}\r\n"
                headers += "Content-Type: application/json"
                writer.write(f"HTTP/1.1 {status} Status\r\n{headers}\r\n\r\n{answer}".encode())
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def _answer(self, key, seconds, refusals):
        if self.refused[key] < max(refusals, key == "busy") or (self.rate and not self._admits()):
            self.refused[key] += 1
            return 429, "{}"
        self.paid[key] += 1
        self.times.append(time.monotonic())
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(seconds)
        self.in_flight -= 1
        return 200, json.dumps({"id": key, "usage": {"total_tokens": 3}})
