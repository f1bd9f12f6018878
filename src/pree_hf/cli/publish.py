"""`pree-hf push` and `pree-hf inspect`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import pree_hf
from pree_hf.cli.console import JsonOption, emit, one_line
from pree_hf.cli.keys import offer_backup

if TYPE_CHECKING:
    from pree_hf.hub.inspection import Inspection
    from pree_hf.hub.pushing.push import Publication


def push(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output of `pree-hf fingerprint`.")],
    repo_id: Annotated[str, typer.Argument(metavar="REPO_ID", help="owner/name. It is made if need be.")],
    keys: Annotated[
        Path | None, typer.Option("--keys", metavar="KEYS", help="The key file, if not in the keyring.")
    ] = None,
    private: Annotated[bool, typer.Option("--private", help="Push only to a private repo.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the folder, with no network.")] = False,
    allow_unfingerprinted: Annotated[
        bool,
        typer.Option(
            "--allow-unfingerprinted", help="Go on though the repo would serve other weights as well."
        ),
    ] = False,
    replace_card: Annotated[
        bool, typer.Option("--replace-card", help="Publish the folder's card in place of the repo's.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a fingerprinted model, and publish it on the Hub in one commit."""
    publication = pree_hf.push(
        folder,
        repo_id,
        keys,
        private,
        dry_run,
        allow_unfingerprinted=allow_unfingerprinted,
        replace_card=replace_card,
        offer_backup=offer_backup,
    )
    emit(asdict(publication), _describe_push(publication), as_json)


def _describe_push(done: Publication) -> str:
    lines = [f"The saved weights answer {done.hits} of {done.total} keys, and agree with the manifest."]
    if done.dry_run:
        lines += [f"A push would upload to {done.url}:", *(f"  {one_line(name)}" for name in done.files)]
        lines.append("Nothing was uploaded, and the repo was not checked.")
    elif done.changed:
        others = {"Removed as stale": done.removed, "Kept and signed": done.kept}
        lines += [f"{label}: {one_line(', '.join(names))}" for label, names in others.items() if names]
        visibility = "private" if done.private else "public"
        lines += [f"Pushed {len(done.files)} files to a {visibility} repo, as {done.commit}:", done.url]
    else:
        lines += ["The repo already holds these files:", done.url]
    return "\n".join(lines)


def inspect(
    source: Annotated[str, typer.Argument(metavar="DIR_OR_REPO", help="A model folder or a Hub repo id.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the repo.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a model's files against its signed manifest. Exits with 1 if anything was changed."""
    result = pree_hf.inspect(source, revision, progress=True)
    emit(result.to_dict(), "\n".join(map(one_line, _describe_inspection(result))), as_json)
    if not result.intact:
        raise typer.Exit(1)


def _describe_inspection(result: Inspection) -> list[str]:
    manifest, changes = result.manifest, result.changes
    signer = "your identity" if result.known_signer else "unknown: not in your keyring"
    if not manifest.signature_valid:
        headline = f"Bad signature: the manifest of {result.source} was changed. Trust nothing that it says."
        signer = "claimed, but not proved"
    elif changes:
        headline = f"Changed: the files of {result.source} are not those that were signed."
    else:
        headline = f"Intact: the signature is good, and every file of {result.source} is as it was signed."
    base = manifest.base_model and "@".join(filter(None, [manifest.base_model, manifest.base_revision]))
    rows = [
        *(("differs", name) for name in changes.differing),
        *(("missing", name) for name in changes.missing),
        *(("added", name) for name in changes.added),
        ("signer", f"{manifest.public_key} ({signer})"),
        ("owner", manifest.owner and f"{manifest.owner} (self-declared)"),
        ("date", f"{manifest.created} (self-declared)"),
        ("base model", base),
        ("key set", manifest.commitment[:16]),
        ("licensee", manifest.licensee_set and f"key set {manifest.licensee_set.commitment[:16]}"),
        ("manifest", manifest.digest),
        ("previous", manifest.previous),
        ("commit", result.commit),
    ]
    return [
        headline,
        *(f"  {label:<12}{value}" for label, value in rows if value),
        "A manifest does not show whose fingerprint a model carries. `pree-hf verify` does.",
    ]
