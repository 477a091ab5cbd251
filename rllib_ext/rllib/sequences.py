"""Steps cut into sequences of one length, for a recurrent model to learn from."""

import numpy as np


class Sequences:
    """Sequences of these `lengths`, each padded to `size`."""

    def __init__(self, lengths: np.ndarray, size: int) -> None:
        self.lengths, self.size = lengths, size
        #: For each padded step, whether it is a real one.
        self.filled = (np.arange(size) < lengths[:, None]).ravel()

    def pad(self, values: np.ndarray, blank: np.ndarray | int = 0) -> np.ndarray:
        """From one row for each step, to (sequences, `size`, ...)."""
        padded = np.full((len(self.filled), *values.shape[1:]), blank, values.dtype)
        padded[self.filled] = values
        return padded.reshape(-1, self.size, *values.shape[1:])
