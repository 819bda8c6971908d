"""`gensweep clean`: show what the cache holds, and free the artifacts that no sweep uses."""

import argparse
import json
import shutil
from pathlib import Path

from gensweep.core.errors import UserError
from gensweep.store.cache import REMOVABLE_STAGES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument(
        "--cache-dir", type=Path, default=Path("results/cache"), help="default: results/cache"
    )
    parser.add_argument("-n", "--dry-run", action="store_true", help="show, and remove nothing")
    parser.epilog = (
        "A sweep uses the artifacts of its latest run for as long as its results directory exists. "
        "Measurements and the Hub's own cache are always kept."
    )


def _get_size_mb(path: Path) -> float:
    return sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir()) / 1e6


def _list_used_entries(cache_dir: Path) -> set[str]:
    used: set[str] = set()
    for file in (cache_dir / "sweeps").glob("*.json"):
        try:
            claim = json.loads(file.read_bytes())
        except ValueError:
            raise UserError(f"{file} is damaged. Run its sweep again, or delete it.") from None
        # Both, so that a claim holds after the project moves, and after the cache alone does.
        if Path(claim["results"]).is_dir() or (cache_dir / claim["from_cache"]).is_dir():
            used.update(claim["uses"])
    # An artifact's compiled kernels have its name.
    used |= {name.replace("export_artifact/", "compile_kernels/") for name in used}
    return used


def _list_entries(stage: Path) -> list[Path]:
    return sorted(path for path in stage.iterdir() if path.is_dir() and not path.is_symlink())


def run_command(args: argparse.Namespace) -> int:
    """List each stage's size, then remove unused artifacts that no job is building."""
    from filelock import Timeout

    from gensweep.store.cache import create_entry_lock

    cache_dir: Path = args.cache_dir
    if not (cache_dir / "sweeps").is_dir():
        raise UserError(f"{cache_dir} is not a gensweep cache. Name one with --cache-dir.")
    stages = [stage for stage in _list_entries(cache_dir) if _list_entries(stage)]
    for stage in stages:
        entry_count, size_mb = len(_list_entries(stage)), _get_size_mb(stage)
        print(f"{stage.name:<20}{entry_count:>7} entries{size_mb:>12,.1f} MB")
    freed_mb, used = 0.0, _list_used_entries(cache_dir)
    for path in (
        path for stage in stages if stage.name in REMOVABLE_STAGES for path in _list_entries(stage)
    ):
        if f"{path.parent.name}/{path.name}" in used:
            continue
        try:
            with create_entry_lock(path.with_name(path.name.removesuffix(".building"))).acquire(
                blocking=False
            ):
                size_mb = _get_size_mb(path)
                if not args.dry_run:
                    shutil.rmtree(path)
        except Timeout:
            continue
        print(f"unused: {path.parent.name}/{path.name} ({size_mb:,.1f} MB)")
        freed_mb += size_mb
    print(f"{'Would free' if args.dry_run else 'Freed'} {freed_mb:,.1f} MB.")
    return 0
