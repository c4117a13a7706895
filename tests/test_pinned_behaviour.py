"""The results and the documented names that a refactoring must keep."""

import inspect
import json

import numpy as np
import pytest

import angd_jax as aj
from tests.pinned_cases import CASES, RESULTS_PATH, compute_result
from tests.shape_checking import enable_shape_checks
from tests.support import validate_except

CASES_IN_CI = ("solve-erf-sgd", "reduced-erf-sgd")
# The parameters in order. Those after * are keyword-only, and = marks a default. More may be added.
SIGNATURES = {
    "Committee": "Q R T * noise= inputs= activation= student_head= teacher_head= teacher_activation= drift= "
    "band_overlaps=",
    "Committee.from_angle": "kappa n=",
    "Committee.from_weights": "student teacher",
    "Committee.random": "key k m n=",
    "Perceptron": "length= cosine= * inputs=",
    "Gaussian": "covariance=",
    "Spectrum": "variances fractions= * alignment=",
    "Correlated": "batch a * binary=",
    "Erf": "",
    "ReLU": "",
    "Linear": "",
    "Activation": "function",
    "SGD": "eta * weight_decay= head_eta=",
    "NGD": "eta",
    "ANGD": "eta rho * closure= shared_inputs=",
    "Hebb": "eta=",
    "PerceptronRule": "eta=",
    "AdaTron": "eta=",
    "OptaxRule": "transformation eta=",
    "Schedule": "alphas values * interpolation=",
    "State": "weights * activation= head= inverse_fisher= key=",
    "solve": "task rule alphas * throw= progress=",
    "simulate": "task rule alphas * n key runs= start= method= dtype= keep_state= checkpoint= progress=",
    "train": "rule start inputs targets * progress=",
    "adaptive_natural_gradient": "learning_rate fisher_rate * loss= axis_name=",
    "tune": "task rule horizon * over knots= objective= n= key= runs= progress=",
    "sweep": "task rule alphas * over n= key= runs= start= method= dtype= progress=",
    "fixed_point": "task rule",
    "critical_rate": "task rule",
    "verify": "task rule * key=",
    "plot": "curves * ax= show= color= band= mathtext=",
    "Curve.time_to": "self level",
    "Curve.error_for": "self teacher_head",
    "Curve.task_at": "self index run=",
    "Curve.from_xarray": "dataset * activation= teacher_activation=",
}
MEMBERS = {
    "AbstractRule": "eta step learn prepare motion flow flow_memory conditions check_start step_traits "
    "flow_traits",
    "AbstractFieldRule": "respond",
    "AbstractActivation": "slope product four_point",
    "Curve": "alpha T eps_g Q R head ok cosine floor band_overlaps state teacher settings to_xarray",
    "Gaussian": "draw",
    "Hebb": "amplitude",
    "State": "weights head activation steps memory key inverse_fisher predict",
    "Update": "memory",
    "Response": "",
    "Tuned": "rule task eps_g history converged on_bound at_floor restricted",
    "FixedPoint": "Q R head eps_g rates escape_time",
    "SolveError": "",
    "Verification": "",
}
AVERAGES_MEMBERS = (
    "alpha overlaps C student teacher noise inputs error gradient head_gradient diffusion fisher with_head "
    "motion velocity_of velocity"
)


@pytest.mark.parametrize("name", validate_except(CASES, *CASES_IN_CI))
def test_result_is_unchanged_and_shapes_match_annotations(name, monkeypatch):
    enable_shape_checks(monkeypatch)
    expected = json.loads(RESULTS_PATH.read_text())[name]
    # Rounding can change the steps of an adaptive method, and so its result by as much as its tolerance.
    is_adaptive = name.startswith(("solve", "gradient", "tune", "sweep-theory", "fixed_point"))
    tolerance = 1e-4 if name.startswith("float32") else 1e-6 if is_adaptive else 1e-9
    np.testing.assert_allclose(compute_result(name), expected, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("name", SIGNATURES)
def test_documented_parameters_are_accepted(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(aj, owner), method) if method else getattr(aj, owner)
    parameters = inspect.signature(function).parameters
    positional, _, keyword = (part.split() for part in SIGNATURES[name].partition("*"))
    actual_positional = [x.name for x in parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    assert actual_positional[: len(positional)] == [x.rstrip("=") for x in positional]
    assert {x.rstrip("=") for x in keyword} <= set(parameters)
    required = {x.name for x in parameters.values() if x.default is x.empty and x.kind is not x.VAR_KEYWORD}
    assert required <= {x for x in positional + keyword if not x.endswith("=")}


@pytest.mark.parametrize("name", MEMBERS)
def test_documented_members_exist(name):
    cls = getattr(aj, name)
    assert set(MEMBERS[name].split()) <= {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}


def test_rule_receives_documented_averages():
    class RecordingSGD(aj.SGD):
        def motion(self, averages, eta):
            assert [name for name in AVERAGES_MEMBERS.split() if not hasattr(averages, name)] == []
            raise StopIteration

    with pytest.raises(StopIteration):
        aj.solve(aj.Committee.from_angle(1.0), RecordingSGD(1.0), [1.0])


def test_shape_check_rejects_mismatched_axes(monkeypatch):
    enable_shape_checks(monkeypatch)
    with pytest.raises(AssertionError, match="compute_change: weights is not"):
        aj.Response(np.ones((1, 2))).compute_change(np.ones((1, 3)), np.ones((2, 4)))
