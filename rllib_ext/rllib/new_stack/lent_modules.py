"""`algo.get_module()` gives an env runner's copy, which the learner's weights would overwrite."""

from typing import Any

import numpy as np
import tree

from .stack import RLModuleStack


class LentModules:
    """Passes on to the learners whatever a user changes in the modules that they were given."""

    def __init__(self, algo: Any) -> None:
        self.algo = algo
        #: By id, the number of the runner's weights, and a copy of them.
        self._known: dict[str, tuple[int, Any]] = {}

    def note(self, module_id: str) -> None:
        """Take the module's present weights for unchanged."""
        if (module := self._module(module_id)) is None:
            self._known.pop(module_id, None)
            return
        weights = tree.map_structure(np.copy, module.get_state())
        self._known[module_id] = self.algo.env_runner._weights_seq_no, weights

    def note_all(self) -> None:
        for module_id in list(self._known):
            self.note(module_id)

    def adopt_changes(self) -> None:
        for module_id, (number, known) in self._known.items():
            module = self._module(module_id)
            if module is not None and number == self.algo.env_runner._weights_seq_no:
                weights = module.get_state()
                if not all(map(np.array_equal, tree.flatten(weights), tree.flatten(known))):
                    RLModuleStack().set_weights(self.algo, module_id, weights)
        self.note_all()

    def _module(self, module_id: str) -> Any:
        module: Any = getattr(self.algo.env_runner, "module", None)
        return module.get(module_id) if hasattr(module, "_rl_modules") else module
