"""The conformance suite's models, and what plain transformers generates with them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import tiny_models
from gensweep.core.model_files import read_configs
from gensweep.engines.base import ModelInfo
from gensweep.engines.model_info import parse_model_info

CONTEXT = 1024
EOS_IDS = {"llama": [70, 300], "t5": [419]}  # not the tokenizer's, which no engine may consult
CONFLICTING_SETTINGS = {
    "do_sample": True,
    "temperature": 5.0,
    "top_k": 3,
    "top_p": 0.5,
    "num_beams": 2,
    "length_penalty": 3.0,
    "repetition_penalty": 3.0,
    "no_repeat_ngram_size": 1,
    "min_length": 12,
    "max_length": 14,
    "suppress_tokens": list(range(100, 200)),
}


def make_prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, tiny_models.VOCABULARY) for _ in range(n)] for n in lengths]


@dataclass(frozen=True)
class Reference:
    directory: Path
    info: ModelInfo
    model: object

    def truncate_at_eos(self, tokens):
        """Up to and including the first end-of-sequence id, as the harness reads an output."""
        ends = [i + 1 for i, token in enumerate(tokens) if token in self.info.eos_ids]
        return list(tokens[: min(ends, default=None)])

    def generate(self, prompts, decoding, **overrides):
        """Each prompt on its own, so that padding plays no part."""
        import torch

        settings = {
            "max_new_tokens": decoding.max_new_tokens,
            "min_new_tokens": decoding.max_new_tokens if decoding.force_length else 0,
            "num_beams": decoding.num_beams,
            "early_stopping": decoding.num_beams > 1,
            "repetition_penalty": decoding.repetition_penalty,
        } | overrides
        outputs = []
        for prompt in prompts:
            ids = torch.tensor([prompt])
            row = self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0]
            outputs.append(
                self.truncate_at_eos(
                    row[1 if self.info.encoder_decoder else len(prompt) :].tolist()
                )
            )
        return outputs

    def compute_logits(self, prompt, continuation=()):
        """[len(continuation) + 1, vocabulary]: after the prompt, and after each further token."""
        import torch

        with torch.inference_mode():
            if self.info.encoder_decoder:
                target = torch.tensor([[self.info.decoder_start_id, *continuation]])
                output = self.model(torch.tensor([prompt]), decoder_input_ids=target)
            else:
                output = self.model(torch.tensor([[*prompt, *continuation]]))
        return output.logits[0, -len(continuation) - 1 :].numpy()


def build_reference(directory, model_type):
    """A model that often ends its sequence, saved with a generation config that must be ignored.

    The Llama pads with an end-of-sequence id, and the T5 with an id of its own.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    eos_ids = EOS_IDS[model_type]
    if model_type == "t5":
        tiny_models.build_model(directory, "t5", eos_token_id=eos_ids[0])
        model = AutoModelForSeq2SeqLM.from_pretrained(directory)
    else:
        ids = {"eos_token_id": eos_ids, "pad_token_id": eos_ids[0]}
        tiny_models.build_model(directory, max_position_embeddings=CONTEXT, **ids)
        model = AutoModelForCausalLM.from_pretrained(directory)
    with torch.no_grad():
        for weight in model.parameters():
            weight.data = weight.data.clone()  # off the memory map of the file about to be replaced
        torch.manual_seed(1)
        for name, weight in model.named_parameters():
            if "norm" in name:  # all ones as built, which would hide a misplaced norm
                weight *= torch.empty_like(weight).uniform_(0.8, 1.2)
        model.get_output_embeddings().weight[eos_ids] *= 2
    model.save_pretrained(directory)
    config, generation = read_configs(directory)
    generation.pop("_from_model_config", None)
    (directory / "generation_config.json").write_text(json.dumps(generation | CONFLICTING_SETTINGS))
    return Reference(directory, parse_model_info(config, generation), model)
