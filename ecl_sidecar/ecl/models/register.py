"""The Consequential Action Register, with the members that this gateway writes."""

from msgspec import field

from ecl_sidecar.ecl.models.common import Model, PinnedResource, Resource


class InputDeclaration(Model):
    input: str
    input_class: str = field(name="class")
    required: bool
    source: str
    maximum_age_seconds: int


class CapabilityPath(Model):
    path_id: str
    entry_point: str
    effect_boundary: str
    interceptor: Resource
    interception_result: str
    last_tested_at: str
    residual_bypass_risk: str
    evidence: list[PinnedResource]


class ActionClass(Model):
    action_class_id: str
    classification: str
    rationale: str
    consequence_dimensions: list[str]
    affected_resources: list[str]
    actor_subject_classes: list[str]
    data_classes: list[str]
    enforcement_class: str
    evidence_profile: str
    decision_inputs: list[InputDeclaration]
    capability_paths: list[CapabilityPath]


class OpenPath(Model):
    """An entry of the Negative Boundary Annex: a way round the gateway that is disclosed."""

    path_id: str
    exclusion_predicates: list[str]
    rationale: str
    evidence: list[PinnedResource]
    reviewer: str
    reviewed_at: str
    expires_at: str


class Register(Model):
    schema_version: str
    register_id: str
    register_version: str
    system_of_interest: Resource
    generated_at: str
    capability_inventory: PinnedResource
    entries: list[ActionClass]
    negative_boundary_annex: list[OpenPath]
