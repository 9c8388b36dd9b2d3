"""What a callback has been seen to do."""

from enum import IntFlag, auto


class Use(IntFlag):
    NOTHING = 0
    MODEL = auto()  # it reached the model or its optimizers
    SWARM = auto()  # it asked the swarm for results or changed its configs
    OUTPUT = auto()  # it logged, printed or wrote a file
    COMPUTES = auto()  # it gave torch one of the model's tensors
    TAKES_NUMBERS = auto()  # it turned a tensor into Python's numbers
    BRANCHES = auto()  # it took the truth of a tensor
    TRAINING_STATE = auto()  # it reached gradients or the state of an optimizer, which only particles have
    KEEPS = auto()  # it changed its own attributes
    KEEPS_NUMBERS = auto()  # in a call in which it took numbers
    KEEPS_WEIGHTS = auto()  # it stored a copy of a weight or layer
    KEEPS_OUTSIDE = auto()  # it changed a global, a variable of an enclosing function, or the data
    WEIGHTS_OUTSIDE = auto()  # it stored a copy of a weight there
    HANDLES_OUTSIDE = auto()  # it stored the handle of a hook there
    EDITS_ATTRIBUTES = auto()  # also modes, hooks, `requires_grad` and metrics
    EDITS_TENSORS = auto()
    EDITS_OPTIMIZERS = auto()
    ADDS_HOOKS = auto()  # or gave the model a function that uses the callback
    EDITS_ANEW = auto()  # it edited something that this hook had not edited before
    EDITS = EDITS_ATTRIBUTES | EDITS_TENSORS | EDITS_OPTIMIZERS
