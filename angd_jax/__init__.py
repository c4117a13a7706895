"""A differentiable simulator of on-line learning: N → ∞ theory, finite-N runs and tuning."""

# The names are lazy so that a program which uses only the optimiser never enables x64 mode.
from . import float64_mode
lazy from .checks import Condition as Condition
lazy from .curve import Curve as Curve
lazy from .data.inputs import AbstractInputs as AbstractInputs
lazy from .data.inputs import Correlated as Correlated
lazy from .data.inputs import Gaussian as Gaussian
lazy from .data.inputs import Spectrum as Spectrum
lazy from .expectations.base import AbstractAverages as AbstractAverages
lazy from .expectations.base import Motion as Motion
lazy from .expectations.fisher import Fisher as Fisher
lazy from .models.activations.base import AbstractActivation as AbstractActivation
lazy from .models.activations.elementary import Linear as Linear
lazy from .models.activations.erf import Erf as Erf
lazy from .models.activations.function import Activation as Activation
lazy from .models.activations.relu import ReLU as ReLU
lazy from .models.base import AbstractModel as AbstractModel
lazy from .optimiser.transformation import adaptive_natural_gradient as adaptive_natural_gradient
lazy from .order_parameters import Overlaps as Overlaps
lazy from .plotting import plot as plot
lazy from .rules.angd.rule import ANGD as ANGD
lazy from .rules.base import AbstractRule as AbstractRule
lazy from .rules.base import Block as Block
lazy from .rules.field_rule import AbstractFieldRule as AbstractFieldRule
lazy from .rules.field_rule import Response as Response
lazy from .rules.ngd import NGD as NGD
lazy from .rules.optax_rule import OptaxRule as OptaxRule
lazy from .rules.perceptron_rules import AdaTron as AdaTron
lazy from .rules.perceptron_rules import Hebb as Hebb
lazy from .rules.perceptron_rules import PerceptronRule as PerceptronRule
lazy from .rules.sgd import SGD as SGD
lazy from .rules.state import State as State
lazy from .rules.state import Student as Student
lazy from .rules.state import Update as Update
lazy from .rules.traits import FlowTraits as FlowTraits
lazy from .rules.traits import Margin as Margin
lazy from .rules.traits import StepTraits as StepTraits
lazy from .schedules.schedule import Schedule as Schedule
lazy from .simulation.simulate import simulate as simulate
lazy from .simulation.train import train as train
lazy from .studies.sweep import sweep as sweep
lazy from .studies.tuning.tune import Tuned as Tuned
lazy from .studies.tuning.tune import tune as tune
lazy from .studies.verify import Verification as Verification
lazy from .studies.verify import verify as verify
lazy from .tasks.base import AbstractTask as AbstractTask
lazy from .tasks.committee import Committee as Committee
lazy from .tasks.perceptron import Perceptron as Perceptron
lazy from .theory.fixed_points import FixedPoint as FixedPoint
lazy from .theory.fixed_points import critical_rate as critical_rate
lazy from .theory.fixed_points import fixed_point as fixed_point
lazy from .theory.solve import SolveError as SolveError
lazy from .theory.solve import solve as solve

float64_mode.enable_float64_for_importer()
