"""The owner's store of identities, key sets and ledgers, and its backups."""
