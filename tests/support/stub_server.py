"""An OpenAI-compatible server of known speed: `python stub_server.py --port P [flags]`.

It has /v1/completions, /v1/chat/completions, /v1/models and /health. GET /stats gives the number
of streaming requests, the most that were in flight at once, and the last one's body.

Speed
  --ttft-ms T, --tpot-ms T  time to the first token, once a slot is free, and between tokens
  --prefill-ms T            further time to the first token for each prompt token not in the cache
  --slots N                 requests served at once; further ones queue
  --prefix-cache            remember prompts, and report `cached_tokens`
  --startup-s T             answer 503 for this long

Content
  --model NAME              the name that it lists; repeat the flag for several
  --tokenizer DIR           count text with DIR/tokenizer.json; otherwise a word is a token
  --weights DIR             write this transformers model's greedy output; otherwise " the the ..."
  --eos-after N             stop after N tokens unless the length is forced; the default is never
  --no-token-ids            take no token ids, and return none
  --strict                  answer 422 to fields that the OpenAI protocol lacks
  --chat-only               answer 404 to /v1/completions
  --template-completions    add a template's five tokens to text prompts
  --close-connections       close each connection after a stream without saying so

Faults
  --api-key KEY             answer 401 to any other key, and echo what was sent
  --truncate-prompts N      silently keep a prompt's last N tokens
  --ignore-forced-length    stop at --eos-after, or else half way, although the length is forced
  --fault KIND              401, 429, 503 or 307; drop (close without a response); die (exit with
                            status 3); hang; broken (close in mid-stream); unfinished (end without
                            a finish reason); error-event; endless
  --fault-share P           the share of requests with the fault, evenly spaced; the default is 1
  --fault-after N           spare the first N requests

--fault applies to streaming requests only, so a client can still connect. gensweep's client takes a
drop on its first reused connection for --close-connections, and sends that request again.
"""

import argparse
import asyncio
import functools
import gc
import itertools
import json
import os
import socket
import time
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import uvloop

FAULTS = ["401", "429", "503", "307", "drop", "die", "hang"]
FAULTS += ["broken", "unfinished", "error-event", "endless"]
EXTENSIONS = {"top_k", "min_p", "repetition_penalty", "ignore_eos", "return_token_ids"}
STREAM_HEADER = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
FILLER = " the"


def parse_arguments():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--model", action="append")
    parser.add_argument("--fault", choices=FAULTS)
    numbers = {"ttft-ms": 20, "tpot-ms": 2, "prefill-ms": 0, "startup-s": 0, "fault-share": 1}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=float, default=default)
    for name in ("slots", "eos-after", "truncate-prompts", "fault-after"):
        parser.add_argument(f"--{name}", type=int, default=0)
    for name in ("tokenizer", "weights", "api-key"):
        parser.add_argument(f"--{name}")
    for name in ("prefix-cache", "no-token-ids", "strict", "chat-only", "template-completions"):
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("close-connections", "ignore-forced-length"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args()


class Model:
    """Tokenizes prompts, and decides replies."""

    def __init__(self, flags):
        self.flags, self.tokenizer, self.network, self.prefix_tree = flags, None, None, {}
        self.directory = flags.tokenizer or flags.weights
        if self.directory:
            from tokenizers import Tokenizer

            self.tokenizer = Tokenizer.from_file(str(Path(self.directory, "tokenizer.json")))
        if flags.weights:
            from transformers import AutoModelForCausalLM

            self.network = AutoModelForCausalLM.from_pretrained(flags.weights)
        self.filler_id = self.encode_text(FILLER, add_special_tokens=False)[0]

    def encode_text(self, text, add_special_tokens=True):
        if self.tokenizer:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return [zlib.crc32(word.encode()) % 256 for word in text.split()]

    def encode_prompt(self, body):
        if "messages" in body:
            tokens = self.encode_text(self.render_chat(body), add_special_tokens=False)
        elif isinstance(body["prompt"], str):
            tokens = [0] * 5 * self.flags.template_completions + self.encode_text(body["prompt"])
        else:
            tokens = body["prompt"]
        return tokens[-self.flags.truncate_prompts :]

    @functools.cached_property
    def chat_tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.directory)

    def render_chat(self, body):
        if not self.directory:
            return " ".join(str(message["content"]) for message in body["messages"])
        return self.chat_tokenizer.apply_chat_template(
            body["messages"], body.get("tools"), add_generation_prompt=True, tokenize=False
        )

    def cache_prompt(self, prompt):
        """Remember `prompt`, and return how many of its tokens were cached."""
        node, cached_count = self.prefix_tree, 0
        for token in prompt[:-1] if self.flags.prefix_cache else ():
            cached_count += token in node
            node = node.setdefault(token, {})
        return cached_count

    def generate(self, prompt, body):
        """The reply as (token id, text) pairs, and its finish reason."""
        limit = body.get("max_tokens") or body.get("max_completion_tokens") or 16
        is_forced, length = bool(body.get("ignore_eos")), self.flags.eos_after or limit
        if is_forced and self.flags.ignore_forced_length:
            is_forced, length = False, self.flags.eos_after or max(1, limit // 2)
        length = limit if is_forced else min(length, limit)
        if self.network:
            pairs = self.generate_greedy(prompt, length, is_forced)
        else:
            pairs = [(self.filler_id, FILLER)] * length
        return pairs, "length" if len(pairs) == limit else "stop"

    def generate_greedy(self, prompt, length, is_forced):
        import torch
        from tokenizers.decoders import DecodeStream

        lengths = {"max_new_tokens": length, "min_new_tokens": length * is_forced}
        output = self.network.generate(torch.tensor([prompt]), do_sample=False, **lengths)
        stream = DecodeStream(skip_special_tokens=True)
        tokens = output[0, len(prompt) :].tolist()
        return [(token, stream.step(self.tokenizer, token) or "") for token in tokens]


@functools.lru_cache(4096)
def encode_token_event(is_chat, text, token):
    choice = {"delta": {"content": text}} if is_chat else {"text": text}
    choice |= {"index": 0, "finish_reason": None}
    return encode_event({"choices": [choice | ({} if token is None else {"token_ids": [token]})]})


def encode_event(event):
    """One server-sent event, as an HTTP chunk."""
    data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


class State:
    """What the connections share."""

    def __init__(self, flags):
        self.flags, self.model, self.start = flags, Model(flags), time.monotonic()
        self.stats = {"requests": 0, "max_in_flight": 0, "last_body": None}
        self.active, self.queue = set(), deque()

    def choose_fault(self):
        number, share = self.stats["requests"] - self.flags.fault_after, self.flags.fault_share
        is_faulty = number > 0 and int(number * share) > int((number - 1) * share)
        return self.flags.fault if is_faulty else None

    def fill_slots(self):
        in_flight = len(self.active) + len(self.queue)
        self.stats["max_in_flight"] = max(self.stats["max_in_flight"], in_flight)
        while self.queue and (not self.flags.slots or len(self.active) < self.flags.slots):
            self.active.add(connection := self.queue.popleft())
            connection.start_stream()

    def release_slot(self, connection):
        self.active.discard(connection)
        if connection in self.queue:
            self.queue.remove(connection)
        self.fill_slots()


class Connection(asyncio.Protocol):
    """Bare HTTP/1.1 with timers, so that the stub stays on time at hundreds of streams."""

    def __init__(self, state):
        self.state, self.flags, self.buffer = state, state.flags, b""
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self.state.release_slot(self)

    def data_received(self, data):
        self.buffer += data
        head, separator, content = self.buffer.partition(b"\r\n\r\n")
        if not separator:
            return
        request_line, *lines = head.decode().split("\r\n")
        headers = {name.lower(): value for name, _, value in (x.partition(": ") for x in lines)}
        if len(content) >= int(headers.get("content-length", 0)):
            self.buffer, self.authorization = b"", headers.get("authorization")
            self.route_request(request_line.split()[1], json.loads(content or "{}"))

    def send_json(self, status, value):
        if status != 200:
            value = {"error": {"message": f"{value} (authorization: {self.authorization})"}}
        content = json.dumps(value).encode()
        head = b"HTTP/1.1 %d Stub\r\nContent-Type: application/json\r\nLocation: /v1/moved\r\n"
        self.transport.write(head % status + b"Content-Length: %d\r\n\r\n" % len(content) + content)

    def route_request(self, path, body):
        flags, names = self.flags, self.flags.model or ["stub"]
        paths = ["/v1/chat/completions", *["/v1/completions"] * (not flags.chat_only)]
        if path == "/stats":
            self.send_json(200, self.state.stats)
        elif time.monotonic() - self.state.start < flags.startup_s:
            self.send_json(503, "loading the model")
        elif flags.api_key and self.authorization != f"Bearer {flags.api_key}":
            self.send_json(401, "wrong API key")
        elif path in ("/health", "/v1/models"):
            self.send_json(200, {"object": "list", "data": [{"id": name} for name in names]})
        elif path not in paths or body.get("model") not in names:
            self.send_json(404, "no such path or model")
        elif flags.strict and EXTENSIONS & body.keys():
            self.send_json(422, f"unknown fields: {sorted(EXTENSIONS & body.keys())}")
        elif flags.no_token_ids and isinstance(body.get("prompt"), list):
            self.send_json(400, "prompt must be a string")
        else:
            self.accept_request(body)

    def accept_request(self, body):
        state, self.body = self.state, body
        self.prompt = state.model.encode_prompt(body)
        self.pairs, self.finish_reason = state.model.generate(self.prompt, body)
        self.usage = {"prompt_tokens": len(self.prompt), "completion_tokens": len(self.pairs)}
        if not body.get("stream"):
            text = "".join(text for _, text in self.pairs)
            choice = {"message": {"content": text}} if "messages" in body else {"text": text}
            choice["finish_reason"] = self.finish_reason
            self.send_json(200, {"choices": [choice], "usage": self.usage})
            return
        state.stats |= {"requests": state.stats["requests"] + 1, "last_body": body}
        self.fault = state.choose_fault()
        if self.fault == "die":
            print("error: the stub died as asked", flush=True)
            os._exit(3)
        elif self.fault == "drop":
            self.transport.abort()
        elif self.fault and self.fault.isdigit():
            self.send_json(int(self.fault), "the stub refuses as asked")
        elif self.fault != "hang":
            self.transport.write(STREAM_HEADER + b"a\r\n: waiting\n\r\n")
            if "messages" in body:
                self.transport.write(encode_event({"choices": [{"delta": {"role": "assistant"}}]}))
            state.queue.append(self)
            state.fill_slots()

    def start_stream(self):
        start = time.monotonic()
        cached_count = self.state.model.cache_prompt(self.prompt)
        self.usage["prompt_tokens_details"] = {"cached_tokens": cached_count}
        is_chat = "messages" in self.body
        has_ids = self.body.get("return_token_ids") and not self.flags.no_token_ids
        events = [
            encode_token_event(is_chat, text, token if has_ids else None)
            for token, text in self.pairs
        ]
        if self.fault == "endless":
            self.events = itertools.cycle(events)
        else:
            self.events = iter(events[: len(events) // 2 + 1] if self.fault else events)
        self.next_event = next(self.events)
        prefill_ms = self.flags.prefill_ms * (len(self.prompt) - cached_count)
        self.due_time = start + (self.flags.ttft_ms + prefill_ms) / 1000
        self.loop.call_later(self.due_time - time.monotonic(), self.send_token)

    def send_token(self):
        if self.transport.is_closing():
            return
        self.transport.write(self.next_event)
        self.next_event = next(self.events, None)
        if self.next_event is None:
            self.finish_stream()
        else:
            self.due_time += self.flags.tpot_ms / 1000
            self.loop.call_later(self.due_time - time.monotonic(), self.send_token)

    def finish_stream(self):
        if self.fault == "broken":
            self.transport.close()
            return
        choice = {"delta": {}} if "messages" in self.body else {"text": ""}
        events = [{"choices": [choice | {"index": 0, "finish_reason": self.finish_reason}]}]
        events.append({"choices": [], "usage": self.usage})
        if self.fault == "error-event":
            events = [{"error": {"message": f"failed (authorization: {self.authorization})"}}]
        elif self.fault == "unfinished":
            events = []
        self.transport.write(b"".join(map(encode_event, [*events, "[DONE]"])) + b"0\r\n\r\n")
        self.state.release_slot(self)
        if self.flags.close_connections:  # late, so that the client has reused it by then
            self.transport.pause_reading()
            self.loop.call_later(0.05, self.transport.close)


async def serve_forever(flags):
    """uvloop's own server accepts one connection per iteration, which delays them under load."""
    state, loop, tasks = State(flags), asyncio.get_running_loop(), set()
    listener = socket.create_server(("127.0.0.1", flags.port), backlog=4096)
    listener.setblocking(False)

    def accept_connections():
        with suppress(BlockingIOError):
            while True:
                accepted, _ = listener.accept()
                setup = loop.connect_accepted_socket(lambda: Connection(state), accepted)
                tasks.add(task := loop.create_task(setup))
                task.add_done_callback(tasks.discard)

    loop.add_reader(listener, accept_connections)
    gc.freeze()
    print(f"listening on port {listener.getsockname()[1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve_forever(parse_arguments()))
