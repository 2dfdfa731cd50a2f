"""A user's own objectives. Each trains on the next token, and logs a frozen model's loss on the same rows."""

import meshwright as mw
from meshwright import ops
from meshwright.objectives.frozen import reference_of, teacher_of


def _total(forward):
    targets, weights = ops.own_tokens(forward.batch.targets), ops.own_tokens(forward.batch.weights)
    return ops.cross_entropy(forward.hidden, forward.model.output_table, targets, weights)


class Plain(mw.Objective):
    scale: float = 1.0

    def frozen(self, model):
        return None

    def loss(self, forward):
        frozen = self.frozen(forward.model)
        metrics = {"frozen": _total(forward.of(frozen))} if frozen else {}
        return mw.Loss(self.scale * _total(forward), forward.batch.weights.sum(), metrics)


class Reference(Plain):
    needs_reference = True

    def frozen(self, model):
        return reference_of(model)


class Teacher(Plain):
    teacher: mw.FrozenModel

    def frozen(self, model):
        return teacher_of(model)


class Forgetful(Plain):
    def frozen(self, model):
        return reference_of(model)


class Optional(Plain):
    watches: bool

    @property
    def needs_reference(self):
        return self.watches

    def frozen(self, model):
        return reference_of(model) if self.watches else None
