"""Attacks on a fingerprint, measures of its harm, and the report of both."""
