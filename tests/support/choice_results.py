"""Made-up results of several models on one labelled workload. No figure here was measured."""

from dataclasses import asdict

import synthetic_results as synthetic
from gensweep.analysis.choice.assemble import add_choices
from gensweep.core.columns import Row
from gensweep.quality.tasks import estimate_task_score


def make_model(seconds, scores=None, tokens=10, noise=0.01, **columns):
    """A model's one cell, which takes `seconds` a request and has a score for each record."""
    rate = tokens / seconds
    cell = {
        "latency_ms": 1000 * seconds,
        "requests_per_s": 1 / seconds,
        "tokens_per_s": rate,
        "tokens_per_s_low": rate / (1 + noise),
        "tokens_per_s_high": rate * (1 + noise),
    }
    if price := columns.get("price_per_hour"):
        cell["cost_per_1k_requests"] = price / 3.6 * seconds
        cell["cost_per_million_tokens"] = price / 3600 / rate * 1e6
    if scores is not None:
        score = estimate_task_score(scores := list(map(float, scores)))
        cell |= {"task_score": score.value, "scored_records": len(scores)}
        cell |= {"task_score_low": score.low, "task_score_high": score.high}
    return cell | columns, scores or []


def build_document(models, objective="latency", min_task_score=None, **point):
    """`models` maps names to what `make_model` returns."""
    document = synthetic.build(models=())
    record_count = max(len(scores) for _, scores in models.values())
    document["record_sets"] = {
        "records": [
            {"id": n, "user_text": f"ticket {n}", "reference": "label", "columns": {"ID": f"T{n}"}}
            for n in range(record_count)
        ]
    }
    goal = {"objective": objective, "min_task_score": min_task_score, "constraints": {}}
    for index, (name, (columns, scores)) in enumerate(models.items()):
        row = Row(cell_id=name, model=name, variant_label="v", status="ok", recommended=True)
        names = {"workload": "triage", "workload_label": "triage", "hardware": synthetic.HARDWARE}
        document["cells"].append(asdict(row) | names | {"batch_size": 1} | columns)
        document["models"][name] = {"source": f"example/{name}"}
        document["details"].append(
            {
                "cell_id": name,
                "meaning": {"workload": {"dataset": "digest"}},
                "point": point,
                "group": name,
                "baseline": index,
                "grid": False,
                "record_set": "records",
                "outputs": [],
                "untimed_outputs": [
                    {
                        "record": n,
                        "text": f"reply of {name}",
                        "finish_reason": "stop",
                        "score": score,
                    }
                    for n, score in enumerate(scores)
                ],
            }
        )
        document["answers"].append(
            {"group": name, "model": name, "workload": "triage", "cell": index, "goal": {**goal}}
            | {"sentence": "Use v.", "notes": [], "rivals": [], "artifact": None, "snippet": None}
        )
    add_choices(document)
    return document


def get_chosen(document, column="model"):
    """The chosen cell's value in `column`, or None."""
    chosen = [index for index, cell in enumerate(document["cells"]) if cell["chosen"]]
    (choice,) = document["choices"]
    assert chosen == [choice["cell"]] * (choice["cell"] is not None)
    return document["cells"][chosen[0]][column] if chosen else None
