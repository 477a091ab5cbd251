"""A small role-playing game: one set of rules, played alone, in teams or in batches."""
