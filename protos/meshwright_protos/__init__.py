"""The gRPC interface of Meshwright."""
