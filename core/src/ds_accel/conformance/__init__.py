"""Checks that a plugin keeps its contracts. `ds-accel check` runs them, and so can pytest."""

from ds_accel.conformance._results import Report, Result
from ds_accel.conformance._runner import assert_conforms, check

__all__ = ["Report", "Result", "assert_conforms", "check"]
