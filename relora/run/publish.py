"""Upload a model or an adapter to the Hub. The scripts' --push_to_hub does the same."""

import argparse
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # its submodules load lazily, so a plain merge stays light

from relora.formats.run_folder import MANIFEST
from relora.formats.side_files import find_side_files, json_text
from relora.util.errors import ArgumentParser, UserError, exit_on_user_error, warn
from relora.util.hub import holds_weights, is_model_file, read_json
from relora.util.terminal import say

_ABSOLUTE_PATH = re.compile(r"(~|[A-Za-z]:)?[/\\][\w. -]+[/\\].*")
_IN_HUB_CACHE = re.compile(r".*[/\\]models--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write there."


def check_access(name: str, private: bool) -> str:
    """Check that we may upload to `name`, and return it as OWNER/NAME. Writes nothing."""
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        raise UserError(f"--hub_model_id {name} is not of the form OWNER/NAME.") from None
    if not hub.get_token():
        raise UserError(f"cannot upload to {name}, since you are not logged in. {_LOG_IN}")
    api = hub.HfApi()
    with _explained(f"cannot upload to {name}", f"Check the name and the connection. {_LOG_IN}"):
        user = api.whoami()
        repo = name if "/" in name else f"{user['name']}/{name}"
        if api.repo_exists(repo):
            api.auth_check(repo, write=True)
            _check_visibility(repo, bool(api.model_info(repo).private), private)
        else:
            _check_may_create(repo, user)
    return repo


def create_repository(name: str, private: bool) -> None:
    """Create the repository if it is new. Only trying shows whether a fine-grained token may."""
    with _explained(f"cannot create {name}", _LOG_IN):
        hub.HfApi().create_repo(name, private=private, exist_ok=True)


def upload(folder: Path, name: str, private: bool) -> None:
    """Upload `folder` in one commit, which also deletes the leftover files of an earlier model."""
    retry = ["python", "-m", "relora.run.publish", str(folder), "--hub_model_id", name]
    if not private:
        retry += ["--hub_private_repo", "false"]
    api = hub.HfApi()
    try:
        repo = check_access(name, private)  # again, since a run may take weeks
        create_repository(repo, private)
        files = _public_files(folder)
        earlier = filter(is_model_file, api.list_repo_files(repo))
        changes: list[Any] = [hub.CommitOperationDelete(old) for old in earlier if old not in files]
        changes += [hub.CommitOperationAdd(file, content) for file, content in files.items()]
        api.create_commit(repo, changes, commit_message="Upload with relora")
    except Exception as error:
        raise UserError(
            f"the upload failed: {_cause(error)}. {folder} is intact. "
            f"To try again: {shlex.join(retry)}"
        ) from error
    say(f"{folder} is uploaded to {api.endpoint}/{repo}")


def is_local(name: str) -> bool:
    """True if `name` is a path and not a Hub id. It need not be a file: Megatron's is a prefix."""
    match = re.fullmatch(r"(\w[\w.-]*)(/\w[\w.-]*)?", name)
    return match is None or Path(match[1]).exists()


def add_hub_flags(parser: argparse.ArgumentParser, required: bool = False) -> None:
    """Add the Hub flags to a script that does not use the trainer's options."""
    parser.add_argument("--hub_model_id", metavar="OWNER/NAME", required=required)
    parser.add_argument(
        "--hub_private_repo",
        type=str.lower,
        choices=["true", "false"],
        nargs="?",
        const="true",
        default="true",
        help="false allows a public repository (default: true)",
    )


def _check_visibility(repo: str, is_private: bool, wants_private: bool) -> None:
    """We never change an existing repository's visibility, since that covers all its history."""
    if wants_private and not is_private:
        raise UserError(
            f"{repo} exists and is public. Pass --hub_private_repo false to publish there, "
            "or name another --hub_model_id."
        )
    if is_private and not wants_private:
        warn(f"{repo} exists and stays private. Its settings on the Hub can make it public.")


def _check_may_create(repo: str, user: dict[str, Any]) -> None:
    owners = [user["name"], *(group["name"] for group in user.get("orgs", []))]
    if repo.partition("/")[0].lower() not in map(str.lower, owners):
        raise UserError(f"cannot create {repo}: your token is for {', '.join(owners)}. {_LOG_IN}")
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError(f"cannot create {repo}: your token may only read. {_LOG_IN}")


def _public_files(folder: Path) -> dict[str, Path | bytes]:
    """Return the files to upload: the model's own, and nothing else that is in the folder."""
    names = {"README.md", *find_side_files([folder])}
    paths = [path for path in folder.iterdir() if path.name in names or is_model_file(path.name)]
    paths += folder.glob("additional_chat_templates/*.jinja")
    return {
        path.relative_to(folder).as_posix(): _public_content(path)
        for path in sorted(filter(Path.is_file, paths))
    }


def _public_content(path: Path) -> Path | bytes:
    if not path.name.endswith("config.json"):
        return path
    settings = read_json(path)
    base = settings.get("base_model_name_or_path")
    public = json.loads(path.read_bytes(), object_hook=_without_paths)
    if cached := _IN_HUB_CACHE.fullmatch(str(base)):
        public |= {"base_model_name_or_path": cached[1].replace("--", "/"), "revision": cached[2]}
    elif base and is_local(base):
        warn(f"the uploaded adapter names no base, since {base} is local. Publish that model too.")
    return path if public == settings else json_text(public).encode()


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    def is_path(key: str, value: Any) -> bool:
        if not isinstance(value, str):
            return False
        return is_local(value) if key.endswith("_path") else bool(_ABSOLUTE_PATH.fullmatch(value))

    return {
        key: None if value and is_path(key, value) else value for key, value in settings.items()
    }


@contextmanager
def _explained(problem: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub's client raises its own types and its HTTP library's
        raise UserError(f"{problem}: {_cause(error)}. {advice}") from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:500].rstrip(".") or type(error).__name__


def main(argv: list[str] | None = None) -> None:
    with exit_on_user_error():
        parser = ArgumentParser(description=__doc__, allow_abbrev=False)
        parser.add_argument("folder", type=Path, help="a run's export, or what merge_lora.py wrote")
        add_hub_flags(parser, required=True)
        args = parser.parse_args(argv)
        if not holds_weights(args.folder) or (args.folder / MANIFEST).exists():
            raise UserError(
                f"{args.folder} is not an exported model. Pass a run's final/ or adapter/, "
                "or a folder that merge_lora.py wrote."
            )
        upload(args.folder, args.hub_model_id, args.hub_private_repo == "true")


if __name__ == "__main__":
    main()
