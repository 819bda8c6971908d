"""Definitions of the terms that the answers use."""

import re

# term: (the pattern that finds it, its definition)
_TERMS = {
    "Cell": (r"\bcells?\b", "one model and variant, measured at one point of a workload."),
    "Variant": (r"\bvariants?\b", "one way to run a model: an engine and its settings."),
    "Engine": (r"\bengine\b", "the library or server that runs the model."),
    "Precision": (r"\bprecision\b", "the number format of the weights. Fewer bits run faster."),
    "Speculating": (r"\bspeculat", "drafting several tokens cheaply for the model to verify."),
    "Baseline": (r"\bbaseline", "the variant of each model that the others are compared with."),
    "Quality gate": (r"\bgate\b", "the check that outputs stay close to the source model's."),
    "Source model": (r"\bsource model", "the model as given, before any export or quantization."),
    "Tokens/s": (r"\btokens/s", "word pieces written a second, counting the time to read prompts."),
    "Top-1 agreement": (r"\btop-1", "the share of tokens that the source model would also pick."),
    "Confirmed": (
        r"\bconfirmed|\bpaired rounds",
        "timed again in paired rounds, which alternate the finalists so that drift hits all alike.",
    ),
    "Unsettled": (r"\bunsettled", "more records or timings could change the answer."),
}


class Glossary:
    """Defines each term once, after the first block of text that uses it."""

    def __init__(self) -> None:
        self.undefined = dict(_TERMS)

    def define_terms(self, text: str) -> dict[str, str]:
        """The definitions of the terms in `text` that no earlier call returned."""
        text = text.lower()
        terms = [term for term, (pattern, _) in self.undefined.items() if re.search(pattern, text)]
        return {term: self.undefined.pop(term)[1] for term in terms}
