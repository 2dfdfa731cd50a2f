"""Loading a model outside a job, generating text with it, and exporting it."""
