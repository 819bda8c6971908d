"""Python that runs a torch artifact without gensweep, or with it for `decode: static`."""

from pathlib import Path

from gensweep.engines.base import FLOAT_TYPES, Setup
from gensweep.engines.torch.engine import is_static

FLOAT = """\
import torch
from transformers import {auto}, GenerationConfig

model = {auto}.from_pretrained(
    {path!r}, dtype=torch.{dtype}, use_kernels=False{remote}
).to({device!r})
"""
QUANTIZED = """\
{restore}

from accelerate import init_empty_weights
from transformers import AutoConfig, {auto}, GenerationConfig

if torch.backends.quantized.engine == "none":  # as on macOS
    torch.backends.quantized.engine = "qnnpack"
directory = Path({path!r})
with init_empty_weights(include_buffers=False):
    model = {auto}.from_config(AutoConfig.from_pretrained(directory{remote}){remote})
model = restore(model, directory / "quantized.safetensors", {device!r})
"""
ATTACH = """\
from peft import PeftModel

PeftModel.from_pretrained(model, {adapter!r})  # changes the model in place
"""
CONFIGURE = "model.generation_config = GenerationConfig({tokens})\n"
STATIC = """\
from gensweep import wrap_static

generate = wrap_static(model, compile={compile})
(new_ids,) = generate([ids], max_new_tokens=32)
"""
GENERATE = """\
prompt = torch.tensor([ids], device=model.device)
output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=32{cache})
new_ids = output[0, {prefix_length}:].tolist()
"""


def render_load_snippet(path: Path, setup: Setup) -> str:
    model = setup.model
    tokens = f"eos_token_id={list(model.eos_ids) or None}, pad_token_id={model.pad_id}"
    if model.encoder_decoder:
        tokens += f", decoder_start_token_id={model.decoder_start_id}"
    if model.first_token_id is not None:
        tokens += f", forced_bos_token_id={model.first_token_id}"
    load = FLOAT if setup.precision in FLOAT_TYPES else QUANTIZED
    load += ATTACH if setup.adapter else ""
    return (load + CONFIGURE + (STATIC if is_static(setup) else GENERATE)).format(
        compile=setup.compile,
        adapter=setup.adapter,
        restore=Path(__file__).with_name("restore.py").read_text(encoding="utf-8"),
        auto="AutoModelForSeq2SeqLM" if model.encoder_decoder else "AutoModelForCausalLM",
        path=str(path),
        dtype=FLOAT_TYPES.get(setup.precision),
        remote=", trust_remote_code=True" if model.trust_remote_code else "",
        device=setup.device,
        tokens=tokens,
        cache=', cache_implementation="static"' if setup.compile else "",
        prefix_length=1 if model.encoder_decoder else "len(ids)",
    )
