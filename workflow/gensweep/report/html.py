"""report.html: one file that needs no network."""

from importlib.resources import files

import jinja2
import yaml

from gensweep.analysis.document import Document
from gensweep.analysis.figures import MAX_NAMED
from gensweep.report import figures, summary
from gensweep.report.glossary import Glossary
from gensweep.report.headline import (
    build_headline,
    list_cell_names,
    list_choice_reasons,
)
from gensweep.report.payload import build_payload
from gensweep.report.privacy import remove_texts, shorten_paths

# Joined into one script, in this order.
_SCRIPTS = (
    *("cells", "elements", "layout", "plot", "series"),
    *("choice", "ranking", "scaling", "lengths", "load", "calls", "texts"),
    *("filter", "table", "main"),
)


def render_html(document: Document, *, include_texts: bool = True) -> str:
    """The whole report, with its data, styles and scripts inside."""
    document = shorten_paths(document)
    if document.get("redacted") or not include_texts:
        document = remove_texts(document)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gensweep.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: "" if value is None else value,
    )
    environment.policies["json.dumps_kwargs"] = {
        "separators": (",", ":"),
        "allow_nan": False,
        "ensure_ascii": False,
    }
    return environment.get_template("report.html.j2").render(
        document=document,
        summary=summary,
        figures=figures,
        headline=build_headline(document),
        choices=list_choice_reasons(document),
        named_rival_count=MAX_NAMED,
        glossary=Glossary(),
        names=list_cell_names(document),
        flags=summary.list_cell_flags(document),
        config=yaml.safe_dump(
            document["config"], sort_keys=False, allow_unicode=True, default_flow_style=None
        ),
        payload=build_payload(document),
        style=_read_page_file("report.css"),
        script="\n".join(_read_page_file(f"{name}.js") for name in _SCRIPTS),
    )


def _read_page_file(name: str) -> str:
    return (files("gensweep.report") / "page" / name).read_text(encoding="utf-8")
