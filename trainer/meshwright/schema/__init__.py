"""The base of the job file's sections, and the error for bad input."""
