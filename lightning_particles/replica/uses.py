"""What the user's code has been seen to do."""

from enum import IntEnum, IntFlag


class Use(IntFlag):
    """Of a callback. Checkpoints hold these numbers. Older ones also have the bits 2, 5, 7 and 10."""

    NOTHING = 0
    MODEL = 1 << 0  # it reached the model or its optimizers
    SWARM = 1 << 1  # it asked the swarm for results or changed its configs
    COMPUTES = 1 << 3  # it gave torch one of the model's tensors
    SEES_VALUES = 1 << 4  # it let Python see the values of a tensor, by which it may decide
    TRAINING_STATE = 1 << 6  # it reached gradients or the state of an optimizer, which only particles have
    KEEPS_NUMBERS = 1 << 8  # it changed its own attributes while it computed with one team of several
    KEEPS_WEIGHTS = 1 << 9  # it stored a copy of a weight or layer
    NUMBERS_OUTSIDE = 1 << 11  # it stored what it computed in a global or a variable of an enclosing function
    HANDLES_OUTSIDE = 1 << 12  # it stored the handle of a hook there
    EDITS_ATTRIBUTES = 1 << 13  # also modes, hooks, `requires_grad` and metrics
    EDITS_TENSORS = 1 << 14
    EDITS_OPTIMIZERS = 1 << 15
    ADDS_HOOKS = 1 << 16  # or gave the model a function that uses the callback
    EDITS_ANEW = 1 << 17  # it edited something that this hook had not edited before
    EDITS = EDITS_ATTRIBUTES | EDITS_TENSORS | EDITS_OPTIMIZERS


class StepEdits(IntEnum):
    """What a scoring has shown `validation_step` to do to the model."""

    NONE = 0
    ALIKE = 1  # it edits, but reads no value by which it could decide how
    OWN = 2
    UNKNOWN = 3  # the fitness does not run it
