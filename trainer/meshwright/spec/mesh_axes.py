"""The mesh axes, and the `parallelism.mesh` section that sizes them."""

from pydantic import field_validator

from meshwright.schema.fields import Integer, Section


class MeshSpec(Section):
    """The size of each mesh axis. One may be -1, which takes the devices that are left."""

    data: Integer = 1
    """Splits the batch. Each replica holds the whole state."""
    fsdp: Integer = 1
    """Splits the batch and the state."""
    tensor: Integer = 1
    """Splits attention heads, the MLP and the vocabulary."""

    @field_validator("*")
    @classmethod
    def _is_a_size(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError(f"{size} is not a size. Use 1 or more, or -1 for the devices that are left")
        return size

    @property
    def sizes(self) -> dict[str, int]:
        return self.model_dump()

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp
