"""Key sets, the owner identity, the keyring and the manifest."""
