"""What both ends hold to beyond jobs.proto: the limits on `SubmitJobRequest.code`, and one header."""

MOST_CODE_FILES = 10_000
MOST_CODE_BYTES = 50 * 2**20
"""Before compression."""
MOST_CODE_DEPTH = 32

STREAM_OPENED = "meshwright-stream-opened"
"""The header with which the service answers a stream before it has anything to send."""

FIRST_ADMIN = "admin"
"""The user who has the service's own token."""
