"""`meshwright eval`: scores a saved model on held-out files and on the harness's tasks."""
