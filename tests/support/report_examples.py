"""Made-up results with an answer over several models, and a way to move an answer."""

import synthetic_results as synthetic

# model: task score, cost per 1,000 requests
MODELS = {"tiny": (0.55, 0.02), "small": (0.86, 0.05), "old": (0.7, 0.2), "large": (0.91, 0.3)}


def set_winner(document, answer, variant_label):
    """Make `variant_label` the cell that `answer` recommends. None leaves it without one."""
    answer["cell"] = None
    for index, (cell, detail) in enumerate(
        zip(document["cells"], document["details"], strict=True)
    ):
        if detail["group"] == answer["group"]:
            cell["recommended"] = cell["variant_label"] == variant_label
            answer["cell"] = index if cell["recommended"] else answer["cell"]


def build_choice_document():
    """`small` is the cheapest of MODELS that scores 0.8, and `old` is off the Pareto front."""
    document = synthetic.build(models=MODELS)
    for cell in document["cells"]:
        score, cost = MODELS[cell["model"]]
        cell.update(task_score=score, task_score_low=score - 0.04, task_score_high=score + 0.04)
        cell.update(cost_per_1k_requests=cost, requests_per_s=1000 / cell["latency_ms"])
    tiny, small, old, large = (answer["cell"] for answer in document["answers"])
    document["cells"][small]["chosen"] = True
    outputs = [
        {"cell": small, "text": "billing", "score": 1},
        {"cell": tiny, "text": "account", "score": 0},
    ]
    document["choices"] = [
        {
            "workload": "chat",
            "groups": [answer["group"] for answer in document["answers"]],
            "objective": "cost",
            "column": "cost_per_1k_requests",
            "min_task_score": 0.8,
            "cell": small,
            "settled": True,
            "sentence": "small is the cheapest that scores 80%.",
            "notes": ["tiny is cheaper, but scores 55%."],
            "candidates": [tiny, small, old, large],
            "pareto": [tiny, small, large],
            "rivals": [{"cell": tiny, "outcome": "ruled_out", "reason": "scores 55%"}],
            "disagreements": [
                {"record": 6, "prompt": "I paid twice.", "reference": "billing", "outputs": outputs}
            ],
            "disagreement_count": 31,
        }
    ]
    return document
