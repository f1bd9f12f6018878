"""Attacks on a fingerprint, measures of its harm, and the report of both."""

from pree_hf.audit.auditing import audit
from pree_hf.audit.results import Audit

__all__ = ["Audit", "audit"]
