"""A TensorFlow ModelV2 as a student."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from rllib_ext.ragged import RaggedBatch

from .student import GRADIENT_LIMIT, WEIGHT_DECAY, WEIGHTS, Student, for_modelv2, modelv2_logps


class TFPolicyStudent(Student):
    """The algorithm's loss is traced once, so all that changes reaches it through variables."""

    def __init__(self, policy: Any) -> None:
        settings = policy.config
        super().__init__(policy.model, settings["model"]["max_seq_len"], settings["seed"])
        self.policy, self.lock = policy, policy._lock
        self.weights = policy.model.trainable_variables()
        self.optimizer = tf.keras.optimizers.Adam(
            beta_2=0.99, weight_decay=WEIGHT_DECAY, jit_compile=False
        )
        self.optimizer.build(self.weights)
        self._weight, self._is_free = tf.Variable(0.0, trainable=False), tf.Variable(True)
        self._batch: Any = None
        self._graphs: dict[str, Any] = {}
        policy.loss = partial(self._whole_loss, policy.loss)
        policy.learn_on_batch = partial(self._learn, policy.learn_on_batch)

    def _observations(self, batch: RaggedBatch) -> Any:
        return batch.to_rows()

    def _loss(self, batch: dict[str, Any]) -> Any:
        logps = modelv2_logps(self.policy.model, self.policy.dist_class, batch)
        return -tf.reduce_sum(tf.reshape(logps, (-1,)) * batch[WEIGHTS])

    def _step(self, batch: dict[str, Any]) -> Any:
        with tf.GradientTape() as tape:
            loss = self._loss(batch)
        found, _ = tf.clip_by_global_norm(tape.gradient(loss, self.weights), GRADIENT_LIMIT)
        pairs = zip(found, self.weights, strict=True)  # The critic's weights have no gradient.
        self.optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        return loss

    def _run(self, function: Callable[[Any], Any], arrays: dict[str, Any]) -> float:
        batch = tree.map_structure(tf.constant, for_modelv2(arrays))
        if self.policy.config["eager_tracing"]:
            if function.__name__ not in self._graphs:
                shapes = tree.map_structure(lambda own: tf.TensorSpec(_open(own), own.dtype), batch)
                self._graphs[function.__name__] = tf.function(function, [shapes], autograph=False)
            function = self._graphs[function.__name__]
        return float(function(batch))

    def _update(self, arrays: dict[str, Any], lr: float) -> float:
        self.optimizer.learning_rate.assign(lr)
        return self._run(self._step, arrays)

    def _measure(self, arrays: dict[str, Any]) -> float:
        return self._run(self._loss, arrays)

    def _learn(self, own: Callable[[Any], Any], batch: Any) -> Any:
        with self.lock:
            arrays = self.penalty_batch()
            if arrays is not None:
                self._feed(for_modelv2(arrays))
            self._weight.assign(0.0 if arrays is None else self.penalty)
            self._is_free.assign(self.is_free)
            return own(batch)

    def _feed(self, arrays: dict[str, np.ndarray]) -> None:
        if self._batch is not None:
            tree.map_structure(lambda variable, own: variable.assign(own), self._batch, arrays)
            return
        self._batch = tree.map_structure(
            lambda own: tf.Variable(tf.constant(own), trainable=False, shape=_open(own)), arrays
        )
        if hasattr(self.policy, "_traced_learn_on_batch_helper"):  # It was traced with no penalty.
            vars(self.policy).pop("_learn_on_batch_helper", None)
            self.policy._traced_learn_on_batch_helper = False

    def _whole_loss(self, own: Callable[..., Any], model: Any, dist_class: Any, batch: Any) -> Any:
        def held(logits: Any, *rest: Any) -> Any:
            return dist_class(tf.where(self._is_free, logits, tf.stop_gradient(logits)), *rest)

        penalty = 0.0
        if self._batch is not None:  # First, as a model keeps the values of its last call.
            lessons = tree.map_structure(tf.convert_to_tensor, self._batch)
            penalty = tf.cond(
                self._weight > 0, lambda: self._weight * self._loss(lessons), lambda: tf.zeros(())
            )
        loss = own(model, held, batch)
        return [loss[0] + penalty, *loss[1:]] if isinstance(loss, list | tuple) else loss + penalty


def _open(array: Any) -> Any:
    return tf.TensorShape((None, *array.shape[1:]))
