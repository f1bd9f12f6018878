"""`pree-hf keys`: list, back up and restore the keyring."""

from __future__ import annotations

import getpass
import os
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group
from rich.table import Table

import pree_hf
from pree_hf.cli.console import JsonOption, emit, note, one_line
from pree_hf.errors import KeysError

if TYPE_CHECKING:
    from pree_hf.keyring.backup import BackupContents
    from pree_hf.keyring.store import Ledger
    from pree_hf.keys.keyset import KeySet

app = typer.Typer(help="List, back up and restore your identity and keys.", no_args_is_help=True)

_PASSPHRASE_HELP = "The passphrase comes from PREE_HF_PASSPHRASE, or else from a prompt or a pipe."
_BACKUP_FAULTS = {"none": "NOT backed up", "outdated": "the ledger or the set is newer than any backup"}


@app.command("list")
def list_keyring(as_json: JsonOption = False) -> None:
    """List the identities and key sets in the keyring. Shows no secret."""
    keyring = pree_hf.Keyring()
    identities = [
        {"public_key": each.public_key, "current": i == 0, "backed_up": keyring.is_backed_up(each.public_key)}
        for i, each in enumerate(keyring.identities())
    ]
    found = keyring.key_sets()
    key_sets: list[dict[str, Any]] = [
        _summary(keys, keyring.ledger(keys)) | {"backed_up": state != "none", "backup": state}
        for keys, state in zip(found, keyring.backup_states(found), strict=True)
    ]
    lines = [f"Keyring: {one_line(keyring.folder)}"]
    for one in identities:
        backup = "backed up" if one["backed_up"] else "NOT backed up: run `pree-hf keys export FILE`"
        lines.append(f"Identity: {one['public_key']} ({'current, ' if one['current'] else ''}{backup})")
    table = Table(box=None, pad_edge=False)
    for heading in ("Key set", "Keys", "Spent", "Claims", "Owner", "Model", "Created", "Identity", "Backup"):
        table.add_column(heading, overflow="fold", no_wrap=heading not in ("Owner", "Model"))
    remarks = []
    for row in key_sets:
        day, identity_id = (row["created"] or "")[:10], (row["public_key"] or "")[:8]
        counts = (row["count"], row["spent"], f"{row['claims_left']} left")
        cells = (row["id"], *counts, row["owner"], row["model"], day, identity_id)
        table.add_row(*(one_line(cell or "-") for cell in cells), row["backup"])
        if row["licensee"]:
            beside = (row["owner_set"] or "-")[:16]
            remarks.append(f"{row['id']} marks the copy for {row['licensee']}, beside {beside}.")
        elif row["marks"]:
            remarks.append(_about_marks(row))
        remarks += [f"{row['id']}: {host} has seen {count} keys." for host, count in row["seen"].items()]
    for state, fault in _BACKUP_FAULTS.items():
        if count := sum(row["backup"] == state for row in key_sets):
            remarks.append(
                f"{count:,} of {len(key_sets):,} key sets: {fault}. Run `pree-hf keys export FILE`."
            )
    empty = "No key sets. `pree-hf fingerprint` makes one, and `pree-hf keys import FILE` restores a backup."
    data = {"keyring": str(keyring.folder), "identities": identities, "key_sets": key_sets}
    emit(data, Group(*lines, table if key_sets else empty, *map(one_line, remarks)), as_json)


@app.command("export", epilog=_PASSPHRASE_HELP)
def export_backup(
    file: Annotated[Path, typer.Argument(help="The backup to write. It must not exist yet.")],
    as_json: JsonOption = False,
) -> None:
    """Write the whole keyring to one file, encrypted under a passphrase."""
    contents = pree_hf.export_keyring(file, partial(_passphrase, confirm=True))
    emit(_backup_summary(file, contents), _exported(file, contents), as_json)


@app.command("import", epilog=_PASSPHRASE_HELP)
def import_backup(
    file: Annotated[Path, typer.Argument(help="A backup made by `keys export`, a key file, or a claim.")],
    as_json: JsonOption = False,
) -> None:
    """Add a backup to the keyring. Nothing that is already there is lost."""
    keyring = pree_hf.Keyring()
    contents = pree_hf.import_keyring(file, partial(_passphrase, confirm=False), keyring)
    current = next((identity.public_key for identity in keyring.identities()), None)
    text = f"Imported {_counted(contents)} from {one_line(file)}."
    if spent := sum(len(ledger.spent) for ledger in contents.ledgers.values()):
        text += f" It marks {spent} keys as spent."
    if shares := sum(len(ledger.spent_shares) for ledger in contents.ledgers.values()):
        text += f" It spends {shares} share{'s' * (shares != 1)} of a mark."
    if current:
        text += f"\nNew keys will be bound to the identity {current[:16]}."
    emit(_backup_summary(file, contents) | {"current": current}, text, as_json)


@app.command("recover")
def recover_keys(
    source: Annotated[str, typer.Argument(metavar="REPO_ID", help="Your published repo, or a model folder.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the repo.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Restore a model's keys from its manifest. Needs the identity that signed it."""
    keyring = pree_hf.Keyring()
    keys = pree_hf.recover(source, revision, keyring)
    licensees = [each.licensee for each in keyring.licensee_sets(keys)]
    lines = [f"Recovered the key set {keys.id} from {one_line(source)}. It is now in the keyring."]
    if names := ", ".join(map(one_line, licensees)):
        lines.append(f"The keyring has the keys of these licensees: {names}.")
    lines.append(
        "A manifest cannot know what happened after it was signed. Run `pree-hf keys import` on your latest "
        "backup and on each later claim, so that spent keys and shares do not count again."
    )
    data = {"source": source, **_summary(keys, keyring.ledger(keys)), "licensees": licensees}
    emit(data, "\n".join(lines), as_json)


def offer_backup(public_key: str) -> bool:
    """In a terminal, offer to back up an identity that has no backup. Returns whether it now has one."""
    keyring = pree_hf.Keyring()
    if not keyring.is_backed_up(public_key) and keyring.find_identity(public_key) and sys.stdin.isatty():
        note("Your identity exists only on this computer. Without it, nobody can recover this model's keys.")
        if _ask("Back it up now? [Y/n]").lower() in ("", "y", "yes"):
            # Not the working folder, which may be the one that is about to be published.
            default = Path.home() / f"pree-hf-backup-{datetime.now():%Y%m%d-%H%M%S}.json"
            file = Path(_ask(f"File [{one_line(default)}]:") or default)
            note(_exported(file, pree_hf.export_keyring(file, partial(_passphrase, confirm=True), keyring)))
    return keyring.is_backed_up(public_key)


def _ask(question: str) -> str:
    print(question, end=" ", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise typer.Abort
    return line.strip()


def _passphrase(confirm: bool) -> str:
    """Never an argument, which the process list and the shell's history would show."""
    if passphrase := os.environ.get("PREE_HF_PASSPHRASE"):
        return passphrase
    if not sys.stdin.isatty():
        if passphrase := sys.stdin.readline().rstrip("\r\n"):
            return passphrase
        raise KeysError("A passphrase is needed. Set PREE_HF_PASSPHRASE, pipe it in, or use a terminal.")
    try:
        passphrase = getpass.getpass("Passphrase: ")
        if confirm and getpass.getpass("The same again: ") != passphrase:
            raise KeysError("The two passphrases differ. No backup was made.")
    except EOFError:
        raise typer.Abort from None
    return passphrase


def _summary(keys: KeySet, ledger: Ledger) -> dict[str, Any]:
    from pree_hf.keys.claimable import claims_left, shares_left

    labels = {"owner", "licensee", "owner_set", "model", "created", "public_key"}
    return {
        "id": keys.id,
        "commitment": keys.commitment,
        "count": len(keys),
        "spent": len(ledger.spent),
        "claims_left": claims_left(keys, ledger.spent),
        "marks": [
            {"base": mark.base and mark.base.name, "base_commit": mark.base and mark.base.commit}
            for mark in keys.marks
        ],
        "spent_shares": len(ledger.spent_shares),
        "shares_left": shares_left(keys, ledger.spent_shares),
        "seen": {host: len(indices) for host, indices in ledger.seen.items()},
        **keys.model_dump(mode="json", include=labels),
    }


def _about_marks(row: dict[str, Any]) -> str:
    bases = dict.fromkeys(f"the base {mark['base']}" if mark["base"] else "no base" for mark in row["marks"])
    left = f"{row['shares_left']} share{'s' * (row['shares_left'] != 1)}"
    return f"{row['id']} has a mark with {' or '.join(bases)}, and {left} of it left for claims."


def _backup_summary(file: Path, contents: BackupContents) -> dict[str, Any]:
    return {
        "file": str(file),
        "identities": [identity.public_key for identity in contents.identities],
        "key_sets": [keys.id for keys in contents.key_sets],
    }


def _counted(contents: BackupContents) -> str:
    identities, key_sets = len(contents.identities), len(contents.key_sets)
    noun = "identity" if identities == 1 else "identities"
    return f"{identities} {noun} and {key_sets} key set{'s' * (key_sets != 1)}"


def _exported(file: Path, contents: BackupContents) -> str:
    return (
        f"Backed up {_counted(contents)} to {one_line(file)}.\n"
        "Copy it off this computer, and keep the passphrase: nothing else opens it."
    )
