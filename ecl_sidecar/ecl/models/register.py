"""The Consequential Action Register, as this gateway writes it and as `verify` reads it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ecl_sidecar.ecl.models.common import Model, PinnedResource, Resource, Uri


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


class SuppliedInput(Model):
    input: Uri
    input_class: Literal["verifiable", "actor_supplied", "judgment"] = field(name="class")
    required: bool
    source: Uri
    maximum_age_seconds: Annotated[int, Meta(ge=0, le=31_622_400)]
    deadline_milliseconds: Annotated[int, Meta(ge=1, le=3_600_000)] = 0
    derived_from: tuple[Uri, ...] = ()


class SuppliedClass(Struct):
    action_class_id: str
    decision_inputs: tuple[SuppliedInput, ...] = ()


class SuppliedRegister(Struct):
    """Anyone's register, as far as a decision basis is compared with it."""

    schema_version: Literal["ecl_action_register_v1"]
    register_id: Uri
    register_version: str
    entries: list[SuppliedClass]
