"""The worker process, `python -m meshwright.worker`. `meshwright.launch` is the other end of its pipes."""
