"""The error of a checkpoint that cannot be read."""


class CheckpointError(ValueError):
    pass
