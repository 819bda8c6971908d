"""Making a batch's call on a worker, while watching for other load."""

import time
from dataclasses import replace

from gensweep.config.sweep import Measure
from gensweep.core.records import Call, Output, Sequence
from gensweep.data.stop_strings import count_tokens_until_stop
from gensweep.measure.batches import Batch
from gensweep.measure.load_monitor import CallMonitor
from gensweep.runtime.worker_process import Worker


class Caller:
    """Turns a batch's index into a `Call`, and keeps each batch's latest outputs."""

    def __init__(self, worker: Worker, batches: list[Batch], measure: Measure) -> None:
        self.worker = worker
        self.batches = batches
        self.timeout_s = measure.call_timeout
        self.monitor = CallMonitor(worker.gpu_monitor, measure.max_other_load, worker.process_root)
        self.start = time.perf_counter()
        self.outputs: dict[int, list[Output]] = {}
        self.distinct_outputs: dict[tuple[int, ...], Output] = {}  # of all calls
        self.step_counts: dict[int, int] = {}  # after which stop strings have ended every row

    def __call__(self, index: int, max_new_tokens: int | None = None) -> Call:
        batch = self.batches[index]
        limit = min(max_new_tokens or self.step_counts.get(index) or 2**31, max(batch.limits))
        call = Call(index, time.perf_counter() - self.start, 0, [])
        with self.monitor.watch_call(call):
            reply = self.worker.send_request(
                "generate",
                self.timeout_s,
                prompts=batch.prompts,
                decoding=replace(batch.decoding, max_new_tokens=limit),
            )
        call.seconds, call.speculation = reply["seconds"], reply["speculation"]
        call.disturbed |= reply["was_stopped"]
        call.compiled = reply["compiled"]
        outputs = []
        for row, prompt, tokens, times, logprobs, row_limit in zip(
            batch.rows,
            batch.prompts,
            reply["outputs"],
            reply["times"],
            reply.get("logprobs") or [None] * len(batch.rows),
            batch.limits,
            strict=True,
        ):
            output = self._build_output(row, tokens[:row_limit], batch)
            count = len(output.tokens)
            outputs.append(replace(output, logprobs=logprobs and logprobs[:count]))
            call.sequences.append(Sequence(row, len(prompt), count, times and times[:count]))
        if not max_new_tokens:
            if batch.stop:
                call.missed_stop = self._update_step_count(index, outputs, reply["outputs"])
            self.outputs[index] = outputs[batch.repeat_count :]
            if self.step_counts.get(index, limit) <= limit:
                self.distinct_outputs |= {(one.prompt, *one.tokens): one for one in outputs}
        return call

    def _build_output(self, row: int, tokens: list[int], batch: Batch) -> Output:
        count = count_tokens_until_stop(self.worker.runner.target.tokenizer, tokens, batch.stop)
        return Output(row, tokens[:count], "stop" if count else None)

    def _update_step_count(self, index: int, outputs: list[Output], rows: list[list[int]]) -> bool:
        """Engines see no text. So one call finds the step at which every row has stopped, and
        later calls end there. Returns whether this call ended at another step."""
        batch, eos_ids = self.batches[index], self.worker.runner.target.setup.model.eos_ids
        self.step_counts[index] = max(
            len(one.tokens) if one.finish_reason or one.tokens[-1] in eos_ids else limit
            for one, limit in zip(outputs, batch.limits, strict=True)
        )
        return self.step_counts[index] != max(map(len, rows))

    def list_outputs(self) -> tuple[list[Output], list[Output]]:
        """The latest pass over the prompts, and the outputs of other calls that differ from it."""
        latest = [output for _, outputs in sorted(self.outputs.items()) for output in outputs]
        keys = {(output.prompt, *output.tokens) for output in latest}
        others = [output for key, output in self.distinct_outputs.items() if key not in keys]
        return sorted(latest, key=lambda output: output.prompt), others
