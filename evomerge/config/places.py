"""Where output goes when the user does not say."""

from pathlib import Path

DEMO_FOLDER = Path("evomerge-demo")


def default_run_folder(study: str | Path) -> Path:
    return Path("runs") / Path(study).stem


def default_extension_folder(run: str | Path) -> Path:
    folder = Path(run) if Path(run).name not in ("", "..") else Path(run).resolve()
    return folder.with_name(f"{folder.name}-extended")


def default_comparison_folder(study: str | Path) -> Path:
    return default_run_folder(study).with_name(f"{Path(study).stem}-compare")
