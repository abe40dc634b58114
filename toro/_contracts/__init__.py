"""Shape contracts on functions and records, and batches of records."""

from toro._contracts.api import checked, collate, describe_record

__all__ = ["checked", "collate", "describe_record"]
