"""The classes that stored data identifies by name and fields alone.

A Dataset can rebuild these. For any other class a checkpoint also records what its code computes, so a new
class is safe by default.
"""

from typing import Any

from ..data.inputs import Correlated, Gaussian, Spectrum
from ..models.activations.elementary import Linear
from ..models.activations.erf import Erf
from ..models.activations.function import Activation
from ..models.activations.relu import ReLU
from ..rules.angd.rule import ANGD
from ..rules.ngd import NGD
from ..rules.optax_rule import OptaxRule
from ..rules.perceptron_rules import AdaTron, Hebb, PerceptronRule
from ..rules.sgd import SGD
from ..schedules.function import Function
from ..schedules.schedule import Schedule
from ..tasks.committee import Committee
from ..tasks.perceptron import Perceptron

ACTIVATIONS = {cls.__name__: cls for cls in (Erf, ReLU, Linear)}
RULES: dict[str, Any] = {cls.__name__: cls for cls in (SGD, NGD, ANGD, Hebb, PerceptronRule, AdaTron)}

_STORED_TYPES = {
    *ACTIVATIONS.values(),
    *RULES.values(),
    *(Committee, Perceptron, Gaussian, Spectrum, Correlated, Schedule),
    *(Activation, Function, OptaxRule),  # Their code is in their fields, which are examined separately.
}


def is_stored_type(cls: type) -> bool:
    """Return True if `cls` is a built-in class that saved files identify by its name and fields alone.

    A subclass does not count, because it may compute something else.
    """
    return cls in _STORED_TYPES
