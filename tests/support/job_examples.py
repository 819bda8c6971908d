"""Running the configs in examples/ on tiny models, and what plain transformers gives for them."""

import functools
import shutil

import yaml

import tiny_models
from locations import ROOT
from sweeps import FAST, Project

EXAMPLES = ROOT / "examples"


class Example(Project):
    """A copy of examples/, with one of its configs open for changes."""

    def __init__(self, directory, name):
        super().__init__(directory)
        leftovers = shutil.ignore_patterns("results", ".*", "__pycache__")
        shutil.copytree(EXAMPLES, directory, ignore=leftovers, dirs_exist_ok=True)
        self.environment["HF_HUB_OFFLINE"] = "1"
        self.config = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_bytes())

    def run_and_load(self, name="sweep", status=0, **changes):
        """Run the config with these sections replaced. Each cell gains its detail and prompts."""
        config = {**self.config, **changes}
        config["measure"] = {**FAST, "warmup": 0}
        config["variants"] = {k: {"threads": 1, **v} for k, v in config["variants"].items()}
        self.write(name, **config)
        self.run("--cores", "1", name=name, status=status)
        document = self.read_document(name)
        return [
            {**detail, **cell, "prompt_set": document["prompt_sets"].get(detail.get("prompt_set"))}
            for cell, detail in zip(document["cells"], document["details"], strict=True)
        ]


def build_early_stopping_model(directory, model_type, end_tokens, **overrides):
    """A tiny model that has this many end-of-sequence ids, and does not echo its input."""
    ends = list(range(tiny_models.EOS, tiny_models.EOS + end_tokens))
    settings = {"eos_token_id": ends, "tie_word_embeddings": False, **overrides}
    return tiny_models.build_model(directory, model_type, **settings)


def filter_cells(cells, **columns):
    found = [cell for cell in cells if all(cell[key] == value for key, value in columns.items())]
    assert found, columns
    return found


def find_cell(cells, **columns):
    (cell,) = filter_cells(cells, **columns)
    return cell


def list_texts(cell):
    assert cell["status"] == "ok", cell["reason"]
    return [output["text"] for output in cell["outputs"]]


@functools.cache
def load(directory):
    import torch
    import transformers

    torch.set_num_threads(1)
    is_t5 = transformers.AutoConfig.from_pretrained(directory).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    return kind.from_pretrained(directory), transformers.AutoTokenizer.from_pretrained(directory)


def generate_continuation(model, ids, **search):
    """transformers' new tokens for one unpadded prompt."""
    import torch

    batch = torch.tensor([ids])
    output = model.generate(input_ids=batch, attention_mask=torch.ones_like(batch), **search)
    return output[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()


def generate_completions(model, tokenizer, prompts, **search):
    outputs = [
        generate_continuation(model, tokenizer(text)["input_ids"], **search) for text in prompts
    ]
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


def run_snippet(snippet, ids):
    names = {"ids": ids}
    exec(snippet, names)
    return list(names["new_ids"])
