"""The limits on `SubmitJobRequest.code`, which both ends hold."""

MOST_CODE_FILES = 10_000
MOST_CODE_BYTES = 50 * 2**20
"""Before compression."""
