"""Pinning Hub models and datasets to the commits that a run began with."""

import dataclasses

from accelerate import Accelerator

from relora.config import Config
from relora.data.files import hub, paths
from relora.distributed.processes import on_main
from relora.util.hub import at_revision, hub_commit


def with_hub_commits(config: Config, accelerator: Accelerator) -> Config:
    """Pin each unpinned Hub name to its latest commit. Only the main process queries the Hub."""
    commits = on_main(accelerator, lambda: _commits(config))
    return dataclasses.replace(config, hub_commits=commits or None)


def _commits(config: Config) -> list[str]:
    found: dict[str, str | None] = {}
    for name in filter(None, [model_name(config), config.tokenizer]):
        found[name] = config.commit_of(name) or hub_commit(name)
    for name in [*config.dataset, *config.eval_dataset]:
        if name != paths.STDLIB and not paths.find_paths(name):
            key = hub.commit_key(name, config)
            found[key] = config.commit_of(key) or found.get(key) or hub.latest_commit(name, config)
    return [f"{name}={commit}" for name, commit in found.items() if commit]


def model_name(config: Config) -> str:
    """Return the model's name, with --model_revision appended if the model is on the Hub."""
    return at_revision(str(config.model_name_or_path or config.model_config), config.model_revision)


def at_commit(name: str, config: Config) -> str:
    commit = config.commit_of(name)
    return f"{name.partition('@')[0]}@{commit}" if commit else name
