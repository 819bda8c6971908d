"""Runs optimum-benchmark, in its own environment: `optimum_peer.py MODEL CELL...`.

A cell is `dtype,prompt_tokens,new_tokens`. All run in one process, which is the peer's best case.
"""

import sys

from optimum_benchmark import (
    Benchmark,
    BenchmarkConfig,
    InferenceConfig,
    InlineConfig,
    PyTorchConfig,
)


def main() -> None:
    model, *cells = sys.argv[1:]
    for cell in cells:
        dtype, prompt_tokens, new_tokens = cell.split(",")
        scenario = InferenceConfig(
            input_shapes={"batch_size": 1, "sequence_length": int(prompt_tokens)},
            generate_kwargs={"max_new_tokens": int(new_tokens), "min_new_tokens": int(new_tokens)},
        )
        backend = PyTorchConfig(model=model, device="cpu", torch_dtype=dtype)
        config = BenchmarkConfig(
            name="peer", launcher=InlineConfig(), scenario=scenario, backend=backend
        )
        print(cell, Benchmark.launch(config).decode.throughput.value)


if __name__ == "__main__":
    main()
