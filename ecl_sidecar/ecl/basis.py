"""The decision basis (DCMP2-053): only verifiable inputs may make an outcome more permissive."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Self

from ecl_sidecar.ecl.extensions import DECISION_BASIS
from ecl_sidecar.ecl.findings import Invalid, rule
from ecl_sidecar.ecl.models import parse_as
from ecl_sidecar.ecl.models.common import Digest, PinnedResource
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.extensions import DecisionBasis, Input
from ecl_sidecar.ecl.models.register import SuppliedInput, SuppliedRegister
from ecl_sidecar.ecl.strict_json import parse_strict
from ecl_sidecar.ecl.timestamps import MILLISECOND, SECOND, instant

ONE_WAY = rule("decision-basis-one-way", 175)
MATCHES_REGISTER = rule("decision-basis-matches-register", 177)
_CONSISTENT = "ecl.rule.register-declarations-consistent.v1"

_STRICTNESS = ("admit", "challenge", "hold", "deny")
_CASELESS_START = r"(?i)(https?://)((?:[^/?#]*@)?)([^/?#]*)|(urn:[^:]*:|[^:]*:)"


@lru_cache(maxsize=256)
def _normal(name: str) -> str:
    """A URI with the parts in which case does not matter brought to one case."""
    if name.islower() and "%" not in name:
        return name
    if start := re.match(_CASELESS_START, name):
        scheme, user, host, other = start.groups("")
        name = scheme.lower() + user + host.lower() + other.lower() + name[start.end() :]
    return re.sub("%..", lambda escape: escape[0].upper(), name)


def basis_problem(response: DecisionResponse) -> str | None:
    """What is wrong with the basis that a response records, read without the request."""
    basis = DECISION_BASIS.of(response)
    if not basis:
        return None
    inputs = {_normal(entry.input): entry for entry in basis.inputs}
    if len(inputs) < len(basis.inputs):
        return "The decision basis lists an input twice."
    admits = response.outcome == "admit"
    alone = basis.verifiable_only_outcome
    supported = False
    for name, entry in inputs.items():
        verifiable, available = entry.input_class == "verifiable", entry.status == "available"
        for origin in _origins(entry, inputs) if entry.derived_from else ():
            if origin == name or origin not in inputs:
                return f"The input {name} derives from itself or from one that is not listed."
            if verifiable and inputs[origin].input_class != "verifiable":
                return f"The verifiable input {name} derives from one that is not verifiable."
            available = available and inputs[origin].status == "available"
        if entry.effect == "supports":
            if not (verifiable and available):
                return f"The input {name} supports the outcome but is not verifiable and available."
            supported = True
        if entry.required and not available and (admits or (verifiable and alone == "admit")):
            return f"The required input {name} was not available for the admit."
    if not supported and (admits or alone == "admit"):
        return "No verifiable input supports the admit."
    if supported and alone and alone != "admit":
        return "An input supports the action although the verifiable inputs do not admit it."
    if alone and _STRICTNESS.index(response.outcome) < _STRICTNESS.index(alone):
        return "The outcome is less strict than the verifiable inputs alone would make it."
    return _timing_problem(basis, instant(response.evaluated_at))


def _origins(entry: Input | SuppliedInput, inputs: Mapping[str, Input | SuppliedInput]) -> set[str]:
    """The inputs that an entry was computed from, directly or through others."""
    origins: set[str] = set()
    waiting = list(entry.derived_from or ())
    while waiting:
        name = _normal(waiting.pop())
        if name not in origins:
            origins.add(name)
            if name in inputs:
                waiting += inputs[name].derived_from or ()
    return origins


def _timing_problem(basis: DecisionBasis, evaluated: int) -> str | None:
    received = basis.received_at
    for entry in basis.inputs:
        name, available = entry.input, entry.status == "available"
        if received and available and not (entry.obtained_at and entry.value_at):
            return f"The available input {name} lacks its times."
        latest = evaluated
        if entry.obtained_at:
            if not received or instant(received) > evaluated:
                return "The decision basis does not show the request received before the decision."
            obtained = instant(entry.obtained_at)
            if available and obtained > evaluated:
                return f"The available input {name} was obtained after the decision."
            latest = min(obtained, evaluated)
        if entry.value_at and instant(entry.value_at) > latest:
            return f"The input {name} describes a time after it was obtained or used."
    return None


def request_problem(response: DecisionResponse, request: DecisionRequest) -> str | None:
    """What is wrong with the basis, given the request that the response answers."""
    basis = DECISION_BASIS.of(response)
    if basis is None:
        return None
    actor = _normal(request.actor.id)
    for entry in basis.inputs:
        if entry.input_class == "verifiable" and _normal(entry.source) == actor:
            return f"The input {entry.input} counts as verifiable but comes from the actor."
    if basis.received_at and instant(basis.received_at) < instant(request.issued_at):
        return "The decision basis has the request received before it was issued."
    return None


class DeclaredInputs(NamedTuple):
    """One version of a register: the inputs that it declares for each action class."""

    reference: PinnedResource
    by_class: dict[str, dict[str, SuppliedInput]]

    @classmethod
    def load(cls, data: bytes) -> Self:
        """Raises `Invalid` for a register that is malformed or contradicts itself (ECL1N-0178)."""
        register = parse_as(value := parse_strict(data), SuppliedRegister, "register")
        by_class: dict[str, dict[str, SuppliedInput]] = {}
        for entry in register.entries:
            inputs = {_normal(each.input): each for each in entry.decision_inputs}
            if entry.action_class_id in by_class or len(inputs) < len(entry.decision_inputs):
                raise Invalid(_CONSISTENT, "It declares an action class or an input twice.")
            by_class[entry.action_class_id] = inputs
            for name, each in inputs.items():
                for origin in _origins(each, inputs):
                    if (
                        origin == name
                        or origin not in inputs
                        or (each.input_class == "verifiable" != inputs[origin].input_class)
                    ):
                        raise Invalid(_CONSISTENT, f"The input {name} cannot derive from {origin}.")
        uri, version = register.register_id, register.register_version
        return cls(PinnedResource(uri=uri, version=version, digest=Digest.of_json(value)), by_class)

    def problem(self, response: DecisionResponse, request: DecisionRequest) -> str | None:
        """How the basis that a response records differs from this register."""
        if (basis := DECISION_BASIS.of(response)) is None:
            return None
        named, own = basis.register, self.reference
        if (named.uri, named.version or own.version, named.digest) != (
            own.uri,
            own.version,
            own.digest,
        ):
            return "The decision basis names another version of the register."
        declared = self.by_class.get(request.action.action_class, {})
        if sorted(map(_declaration, basis.inputs)) != sorted(map(_declaration, declared.values())):
            return "The inputs of the decision basis are not as the register declares them."
        for entry in basis.inputs:
            limits, received = declared[_normal(entry.input)], basis.received_at
            age = instant(response.evaluated_at) - instant(entry.value_at or response.evaluated_at)
            wait = (
                instant(entry.obtained_at) - instant(received)
                if received and entry.obtained_at
                else 0
            )
            is_late = 0 < limits.deadline_milliseconds * MILLISECOND < wait
            if entry.status == "available" and (
                is_late or age > limits.maximum_age_seconds * SECOND
            ):
                return f"The input {entry.input} counts as available, but was late or too old."
        return None


def _declaration(entry: Input | SuppliedInput) -> tuple[str, str, bool, str, list[str]]:
    origins = sorted(map(_normal, entry.derived_from or ()))
    return _normal(entry.input), entry.input_class, entry.required, _normal(entry.source), origins
