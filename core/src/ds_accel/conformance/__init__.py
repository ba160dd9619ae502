"""Checks that a plugin keeps its contracts. `ds-accel check` runs them, and so can pytest."""

from ds_accel.conformance._case import Case, cases_of
from ds_accel.conformance._guards import Guards
from ds_accel.conformance._jobs import Job
from ds_accel.conformance._results import Report, Result, require, require_close
from ds_accel.conformance._runner import assert_conforms, check

__all__ = [
    "Case",
    "Guards",
    "Job",
    "Report",
    "Result",
    "assert_conforms",
    "cases_of",
    "check",
    "require",
    "require_close",
]
