"""Version 1 of the gRPC API. `protos/generate.py` writes all here but the .proto files."""
