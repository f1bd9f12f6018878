"""Files written by version 1 of each format. They must stay readable: never write them again."""

import shutil
from pathlib import Path

from pree_hf import Keyring, import_keyring, inspect, recover

STORED = Path(__file__).parent / "stored"
PUBLIC_KEY = "0b3ef50d285633c80a44f98fd87f4aebf1b9ceb2b1b2f8ebfe9e8a7f0b86c23c"
COMMITMENT = "4a8f6081c39967187a9da445cdd1c99188a6c9a4ea939fab4d6930f47b690280"
DIGEST = "6a946897fd4ccd073e46d448fbf0f69f159c148184180486c4a6868930f60747"


def test_the_keyring_and_its_identity(home):
    keyring = Keyring(shutil.copytree(STORED / "keyring", home / "keyring"))
    assert keyring.identity().public_key == PUBLIC_KEY
    assert keyring.is_backed_up(PUBLIC_KEY)
    assert [keys.commitment for keys in keyring.key_sets()] == [COMMITMENT]


def test_the_backup():
    import_keyring(STORED / "backup.json", "a fixture, not a secret")
    assert Keyring().identities() == Keyring(STORED / "keyring").identities()
    assert [keys.commitment for keys in Keyring().key_sets()] == [COMMITMENT]


def test_the_manifest():
    result = inspect(STORED / "model")
    assert result.intact
    assert (result.manifest.digest, result.manifest.owner) == (DIGEST, "Acmé")
    Keyring().import_identities(Keyring(STORED / "keyring").identities())
    assert recover(STORED / "model").to_bytes() == Keyring(STORED / "keyring").find(COMMITMENT).to_bytes()
