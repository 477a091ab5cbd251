"""Learning from a teacher or from recorded play, before and beside the algorithm."""
