"""`python -m benchmarks.bare ENGINE ARTIFACT THREADS PROPERTIES`: tokens/s with no harness."""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROMPT_TOKENS, NEW_TOKENS, WARMUPS, CALLS = 128, 64, 1, 3
IDS = list(range(1000, 1000 + PROMPT_TOKENS))
Generate = Callable[[], int]  # returns the tokens made


def load_torch(path: str, threads: int) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model, ids = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32),
        torch.tensor([IDS]),
    )
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    generate = torch.inference_mode()(model.generate)
    return lambda: generate(ids, do_sample=False, **lengths).shape[1] - PROMPT_TOKENS


def load_onnxruntime(path: str, threads: int) -> Generate:
    import onnxruntime_genai as og

    config, length = og.Config(path), PROMPT_TOKENS + NEW_TOKENS
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)

    def generate() -> int:
        params = og.GeneratorParams(model)
        params.set_search_options(
            max_length=length, min_length=length, do_sample=False, random_seed=0
        )
        generator = og.Generator(model, params)
        generator.append_tokens(IDS)
        while not generator.is_done():
            generator.generate_next_token()
        return len(generator.get_sequence(0)) - PROMPT_TOKENS

    return generate


def load_openvino(path: str, threads: int) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    properties = {**json.loads(sys.argv[4]), "INFERENCE_NUM_THREADS": threads}
    pipeline = genai.ContinuousBatchingPipeline(path, genai.SchedulerConfig(), "CPU", properties)
    config = genai.GenerationConfig(max_new_tokens=NEW_TOKENS, ignore_eos=True)
    prompt = ov.Tensor(np.array([IDS], np.int64))
    return lambda: len(pipeline.generate([prompt], [config])[0].m_generation_ids[0])


def load_ctranslate2(path: str, threads: int) -> Generate:
    import ctranslate2

    settings = {"compute_type": "int8_float32", "intra_threads": threads}
    with ThreadPoolExecutor(1) as loader:  # as the engine does, or this would be no fair peer
        model = loader.submit(ctranslate2.Generator, path, **settings).result()
    vocabulary = json.loads(Path(path, "vocabulary.json").read_bytes())
    batch = [[vocabulary[token] for token in IDS]]
    options = {
        "max_length": NEW_TOKENS,
        "min_length": NEW_TOKENS,
        "include_prompt_in_result": False,
    }
    return lambda: len(model.generate_batch(batch, **options)[0].sequences_ids[0])


def main() -> None:
    engine, path, threads = sys.argv[1:4]
    generate = globals()[engine](path, int(threads))
    for _ in range(WARMUPS):
        generate()
    start = time.perf_counter()
    tokens = sum(generate() for _ in range(CALLS))
    assert tokens == CALLS * NEW_TOKENS
    print(tokens / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
