"""run.py's command line, and the loop that answers its `generate` function."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.core.formatting import escape_controls, format_number
from gensweep.core.variables import PRIVACY_VARIABLES
from gensweep.ship.standalone import check
from gensweep.ship.standalone.generator import Generator, is_endpoint, list_hardware_warnings
from gensweep.ship.standalone.prompts import PromptInput
from gensweep.ship.standalone.settings import CHECK_FILE, SETTINGS_FILE, Settings, read_shipped_file
from gensweep.specs.servers import Endpoint

EXPECTED_ERRORS = (UserError, Unsupported, EngineFailure)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run.py", description="Generate text with this directory's model.", allow_abbrev=False
    )
    parser.add_argument("prompts", nargs="*", metavar="TEXT", help="default: standard input")
    parser.add_argument(
        "--jsonl",
        metavar="FILE",
        help="read one JSON prompt a line (- is standard input), and print one JSON reply a line",
    )
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: as measured")
    parser.add_argument("--seed", type=int, metavar="N", help="for sampling; default: random")
    parser.add_argument("--url", help="a running server's, ending in /v1; default: start one")
    parser.add_argument(
        "--check", action="store_true", help="reproduce recorded outputs, and report the speed"
    )
    parser.add_argument("--replies-fd", type=int, help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if bool(args.prompts) + bool(args.jsonl) + args.check > 1:
        parser.error("give only one of TEXT, --jsonl and --check")
    if not (args.prompts or args.jsonl or args.check or args.replies_fd) and sys.stdin.isatty():
        parser.error("give a TEXT, --jsonl or --check")
    return args


def prepare_process(trust_remote_code: bool) -> None:
    """This process only tokenizes, so it needs no network and no torch."""
    os.environ.update(PRIVACY_VARIABLES)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is absent
    if not trust_remote_code:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or transformers imports it


def main(directory: Path) -> int:
    """Run the model in the shipped `directory`, as the arguments ask."""
    args = _parse_arguments()
    try:
        settings = _read_settings(directory, args.url)
        inputs = [] if args.check or args.replies_fd else _read_inputs(args)
        prepare_process(settings.model.setup.model.trust_remote_code)
        for warning in list_hardware_warnings(settings):
            print(f"warning: {warning}", file=sys.stderr)
        with Generator(directory, settings) as generator:
            if args.check:
                return _run_check(generator, directory)
            if args.replies_fd:
                _serve_requests(generator, args.replies_fd)
                return 0
            for one in generator.generate(inputs, args.max_new_tokens, args.seed):
                if args.jsonl:
                    ids = {"prompt_ids": one.prompt_tokens, "token_ids": one.tokens}
                    rollout = ids | {"logprobs": one.logprobs} if one.logprobs else {}
                    print(json.dumps({"text": one.text, **rollout}))
                else:
                    print(escape_controls(one.text) if sys.stdout.isatty() else one.text)
    except EXPECTED_ERRORS as error:
        print(escape_controls(f"error: {error}"), file=sys.stderr)
        if args.replies_fd:
            os.write(args.replies_fd, json.dumps({"error": str(error)}).encode() + b"\n")
        return 2
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        return 130
    return 0


def _read_settings(directory: Path, url: str | None) -> Settings:
    settings = read_shipped_file(directory / SETTINGS_FILE, Settings)
    if not url:
        return settings
    if not settings.server:
        raise UserError("--url needs a server, and this directory holds an engine. Remove it.")
    if not url.startswith(("http://", "https://")):
        raise UserError(f"--url {url} is no URL. Write it as in http://127.0.0.1:8080/v1.")
    measured = settings.server.target
    key_variable = measured.api_key_env if isinstance(measured, Endpoint) else None
    endpoint = Endpoint(url, measured.served_model, key_variable, measured.api)
    return replace(settings, server=replace(settings.server, target=endpoint))


def _read_inputs(args: argparse.Namespace) -> list[PromptInput]:
    if args.prompts:
        return list(args.prompts)
    name = "standard input" if args.jsonl in (None, "-") else args.jsonl
    try:
        content = Path(name).read_bytes() if name == args.jsonl else sys.stdin.buffer.read()
        text = content.decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {name} as UTF-8: {error}.") from None
    if not args.jsonl:
        return [text.rstrip("\r\n")]
    inputs = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            inputs += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise UserError(f"{name}, line {number} is not JSON: {error}.") from None
    return inputs


def _serve_requests(generator: Generator, replies_fd: int) -> None:
    """One `[method, arguments]` a line on standard input, and one reply a line out."""
    methods: dict[str, Callable[..., object]] = {
        "generate": lambda **arguments: list(map(asdict, generator.generate(**arguments))),
        "refresh": generator.refresh,
    }
    with os.fdopen(replies_fd, "w", closefd=False) as replies:
        for line in sys.stdin:
            method, arguments = json.loads(line)
            try:
                reply = {"result": methods[method](**arguments)}
            except (UserError, Unsupported) as error:
                reply = {"invalid": str(error)}
            print(json.dumps(reply), file=replies, flush=True)


def _run_check(generator: Generator, directory: Path) -> int:
    settings = generator.settings
    check_set = read_shipped_file(directory / CHECK_FILE, check.CheckSet)
    changed_count = check.count_changed_prompts(generator, check_set)
    comparison = check.compare_outputs(
        check_set, check.generate_pass(generator, check_set), settings
    )
    tokens_per_s = check.measure_tokens_per_s(generator, check_set)
    has_passed = comparison.is_reproduced and not changed_count
    hardware = settings.gpu or settings.machine.processor
    origin = "" if is_endpoint(settings) else f" to those recorded on {hardware}"
    if changed_count:
        print(
            f"Prompts: {changed_count} of {len(check_set.inputs)} get other token ids than were "
            f"recorded. The tokenizer, or `prompts` in {SETTINGS_FILE}, has changed."
        )
    print(f"Outputs: {comparison.describe(origin)}.")
    assert check_set.tokens_per_s
    source = "in the sweep" if check_set.is_from_sweep else "when this directory was written"
    print(
        f"Speed: {format_number(tokens_per_s)} tokens/s here, and "
        f"{format_number(check_set.tokens_per_s)} on the same prompts {source} "
        f"({tokens_per_s / check_set.tokens_per_s:.2f}×)."
    )
    print("Check passed." if has_passed else "Check failed.")
    return 0 if has_passed else 1
