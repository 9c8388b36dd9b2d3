"""Training batches whose order and randomness follow from keys, so that no rank count or resume changes them."""
