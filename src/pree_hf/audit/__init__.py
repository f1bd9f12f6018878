"""Attacks on a fingerprint, measures of its harm, and the report of both."""

from pree_hf.audit.results import Audit
from pree_hf.audit.run import audit

__all__ = ["Audit", "audit"]
