"""What is said of bad data."""

from __future__ import annotations

from ds_accel import DsAccelError

LARGEST_RECORD = 10_000_000  # characters
TOO_LARGE = f"this record is over the limit of {LARGEST_RECORD:,} characters"
NOT_UTF8 = "this is not UTF-8; save the file as UTF-8 (in a spreadsheet, as CSV UTF-8)"


class RecordError(DsAccelError):
    def __init__(self, source: str, place: str, reason: object) -> None:
        super().__init__(f"{source}, {place}: {reason}")
