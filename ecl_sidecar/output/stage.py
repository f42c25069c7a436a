"""The output stage: what the agent may get of a server's answer."""

import contextlib
import functools
import os
import pwd
import secrets
from typing import Any

from msgspec.structs import replace

from ecl_sidecar.claim.builtin_tools import FETCH_TOOL
from ecl_sidecar.claim.lock import Launch, Mapped
from ecl_sidecar.claim.model import Tool
from ecl_sidecar.decision.schemas import SchemaChecker
from ecl_sidecar.ecl.canonical import Content, Json, canonical, content, parse, verbatim
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.instance import Instance
from ecl_sidecar.output import redaction
from ecl_sidecar.output.saved_files import with_saved_file_note
from ecl_sidecar.wire import mcp, rpc


def is_guarded(controls: Tool) -> bool:
    """Whether the output mode keeps all free text of the server's from the agent."""
    return controls.output != "pass"


def is_trimmed(controls: Tool) -> bool:
    return bool(
        controls.redact_fields
        or controls.redact_patterns
        or controls.max_result_bytes
        or controls.max_result_characters
    )


def unattended(mapped: Mapped) -> Mapped:
    """For an answer that only the evidence gets: nobody is to release it, or to check its data."""
    if not is_guarded(mapped.controls):
        return mapped
    return replace(mapped, controls=replace(mapped.controls, output="metadata_only"))


def listed(mapped: Mapped) -> Json:
    """A tool's definition, with an `outputSchema` only where the answer will keep to it."""
    definition: Json = parse(mapped.as_listed.encode())
    controls = mapped.controls
    if controls.output == "strict_data":
        definition["outputSchema"] = parse(strict_schema(mapped))
    elif is_guarded(controls) or is_trimmed(controls):
        definition.pop("outputSchema", None)
    return definition


def strict_schema(mapped: Mapped) -> bytes:
    """The claim's schema for the tool, or else the server's own as it was reviewed."""
    if mapped.controls.output_schema:
        return canonical(parse(mapped.controls.output_schema.encode()))
    return canonical(parse(mapped.definition.encode()).get("outputSchema", False))


@functools.cache
def _home_of(uid: int) -> str:
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        return os.path.realpath(pwd.getpwuid(uid).pw_dir)
    return ""


def _with_hint(response: Json, hint: str) -> Json:
    blocks = rpc.member(response, "result", "content")
    if not (isinstance(blocks, list) and response["result"].get("isError")):
        return response
    note = {"type": "text", "text": f"ecl-sidecar: {hint}"}
    return response | {"result": response["result"] | {"content": [*blocks, note]}}


class Stage:
    """Applies a tool's output controls to the answer to one call."""

    def __init__(
        self, instance: Instance, launch: Launch, mapped: Mapped, call: Json, exchange: str
    ) -> None:
        self._launch, self._mapped, self._controls = launch, mapped, mapped.controls
        self._instance, self._call, self._exchange = instance, call, exchange
        self.quarantined: Content | None = None
        self.salt = ""
        """Prefixed to the original before it is digested, so redacted text cannot be guessed."""

    async def apply(self, response: Json, checker: SchemaChecker, hint: str = "") -> Json:
        """`hint` follows a tool's error. Raises `Unreadable` if there is no canonical form."""
        controls = self._controls
        shaped = self._with_input_rules(response)
        if controls.output == "strict_data":
            shaped = _data_alone(shaped)
        if is_trimmed(controls):
            shaped = await redaction.without_blocking(self._trimmed, shaped)
        if controls.output == "strict_data":
            shaped = await self._strict(shaped, checker)
        elif is_guarded(controls):
            shaped = self._withheld(content(shaped))
        else:
            home = f"{self._instance.server_homes}/{self._launch.name}"
            trial, users = self._instance.same_account, _home_of(self._instance.agent.uid)
            shaped = with_saved_file_note(shaped, self._call, self._launch, home, trial, users)
            shaped = _with_hint(shaped, hint) if hint else shaped
        if shaped is not response and "result" in shaped:
            if controls.redact_fields or controls.redact_patterns:
                self.salt = secrets.token_hex(16)
            original = self.salt.encode() + canonical(response)
            rpc.add_meta(shaped["result"], mcp.ORIGINAL_DIGEST, to_json(Digest.of(original)))
        return shaped

    def _with_input_rules(self, response: Json) -> Json:
        """The claim, not the agent, says whether a server may sample and what its roots are."""
        requests = rpc.member(response, "result", "inputRequests")
        if not isinstance(requests, dict):
            return response
        methods = [rpc.member(request, "method") for request in requests.values()]
        if "sampling/createMessage" in methods and not self._launch.sampling:
            why = (
                "ecl-sidecar: The call was sent, and the server asked to use your model."
                " The claim does not grant that (`sampling`). Tell the user."
            )
            return rpc.error(response["id"], mcp.INTERNAL_ERROR, why)
        if "roots/list" in methods:
            response = response | {"result": dict(response["result"])}
            rpc.add_meta(response["result"], mcp.ROOTS, self._launch.root_list())
        return response

    def _trimmed(self, response: Json) -> Json:
        if extra := rpc.extra_members(response):  # they would escape the redaction and the caps
            response = {name: each for name, each in response.items() if name not in extra}
        response = redaction.redacted(response, self._controls)
        if "error" in response:
            error = response["error"]
            cut = redaction.cut(error, self._controls, [error["message"]])
            return response if cut is None else rpc.error(response["id"], error["code"], cut)
        result = response["result"]
        inner = result.get("result") if self._call["method"] == "tasks/get" else None
        payload = inner if isinstance(inner, dict) else result
        cut = redaction.cut(result, self._controls, redaction.texts(payload))
        if cut is None:
            return response
        failed = payload.get("isError") is True or not _is_complete(result)
        if payload is not inner:
            return self._answer(cut, failed)
        kept = redaction.task_around(result) | {"taskId": self._call["params"]["taskId"]}
        return rpc.result(response["id"], kept | {"result": tool_result(cut, failed)})

    def _withheld(self, held: Content) -> Json:
        status = _status(held.value)
        about: Json = {"status": status, "sha256": Digest.of(held.canonical).value}
        about["bytes"] = len(held.canonical)
        if self._controls.output == "quarantine":
            self.quarantined = held
            about["quarantine_id"] = self._exchange
            about["next"] = f"Once the user has released it, fetch it with {FETCH_TOOL}."
        answer = self._answer(verbatim(about).decode(), failed=status != "ok")
        if self._call["method"] == "tools/call":
            answer["result"]["structuredContent"] = about
        return answer

    async def _strict(self, response: Json, checker: SchemaChecker) -> Json:
        data = rpc.member(response, "result", "structuredContent")
        status = _status(response)
        if status == "ok" and data is not None:
            text = canonical(data)
            if await checker.mismatch(strict_schema(self._mapped), text) is None:
                # Clients that read only `content` get the same data, written out by the gateway.
                result = tool_result(text.decode(), failed=False)
                return rpc.result(response["id"], result | {"structuredContent": parse(text)})
        fault = "data outside its schema" if data is not None else "no data, or more than its cap"
        fault = fault if status == "ok" else f"the status `{status}`"
        why = f"ecl-sidecar: The call ran. The server answered with {fault}, so it is withheld."
        return self._answer(why, failed=True)

    def _answer(self, text: str, failed: bool) -> Json:
        """A response to the call's method that holds only this text."""
        method, identifier = self._call["method"], rpc.id_of(self._call)
        result: Json
        if method == "tools/call":
            return rpc.result(identifier, tool_result(text, failed))
        if failed or method not in ("resources/read", "prompts/get"):
            return rpc.error(identifier, mcp.INTERNAL_ERROR, text)
        if method == "prompts/get":
            result = {"messages": [{"role": "user", "content": {"type": "text", "text": text}}]}
        else:
            item = {"uri": self._call["params"].get("uri"), "mimeType": "text/plain", "text": text}
            result = {"contents": [item], **mcp.NOT_CACHED}
        return rpc.result(identifier, result | {"resultType": "complete"})


def tool_result(text: str, failed: bool) -> Json:
    blocks = [{"type": "text", "text": text}]
    return {"content": blocks, "isError": failed, "resultType": "complete"}


def _data_alone(response: Json) -> Json:
    """Drops what `strict_data` never passes on, so that it does not count towards a cap."""
    if "error" in response:
        return response
    kept = response["result"].keys() & {"structuredContent", "isError", "resultType"}
    return response | {"result": {name: response["result"][name] for name in kept}}


def _status(response: Any) -> str:
    if "error" in response or response["result"].get("isError") is True:
        return "error"
    return "ok" if _is_complete(response["result"]) else "unfinished"


def _is_complete(result: Json) -> bool:
    return bool(result.get("resultType", "complete") == "complete")
