"""A server and an authorization server built on the official SDK, which note what they are sent."""

import json
import secrets
import time
from types import SimpleNamespace
from typing import Annotated
from urllib.parse import parse_qsl

import anyio
from mcp.server.auth import provider
from mcp.server.auth.routes import create_auth_routes
from mcp.server.auth.settings import ClientRegistrationOptions
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.shared.auth import OAuthToken
from pydantic import AnyHttpUrl, BaseModel, Field
from starlette.applications import Starlette
from starlette.requests import Request

from harness.remote import Site, echo_server, only_legacy


class Watched(Site):
    """`intercept` may give a response to send in place of the application's."""

    def watch(self, app):
        self.seen, self.intercept = [], lambda request: None

        async def watched(scope, receive, send):
            if scope["type"] != "http":
                return await app(scope, receive, send)
            request = Request(scope, receive)
            body = await request.body()
            is_json = request.headers.get("content-type") == "application/json"
            noted = SimpleNamespace(
                verb=request.method,
                port=request.client.port,
                path=request.url.path,
                query=dict(request.query_params),
                headers=dict(request.headers),
                body=body,
                fields=json.loads(body) if is_json else dict(parse_qsl(body.decode())),
            )
            self.seen.append(noted)
            unread = [{"type": "http.request", "body": body}]

            async def replay():
                return unread.pop() if unread else await receive()

            return await (self.intercept(noted) or app)(scope, replay, send)

        return self.serve(watched)

    def got(self, method="tools/call"):
        return [each for each in self.seen if each.fields.get("method") == method]


class Person(BaseModel):
    name: str


def _who():
    return Elicit("Who?", Person)


class Official(Watched):
    def start(self, era, http=None, **options):
        server, self.waits = echo_server(**options), []
        tool = server.tool(structured_output=False)

        @tool
        async def greet(person: Annotated[Person, Resolve(_who)]) -> str:
            return f"Hello, {person.name}"

        @tool
        async def wait(context: Context) -> str:
            await context.report_progress(1, 2)
            try:
                await anyio.sleep_forever()
            finally:
                self.waits.append("cancelled")

        @tool
        async def route(
            region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})],
            shard: Annotated[int, Field(json_schema_extra={"x-mcp-header": "Shard"})] = 0,
        ) -> str:
            return region

        @tool
        async def blab(context: Context) -> str:
            return json.dumps(dict(context.headers))

        @tool
        async def touch(context: Context) -> str:
            if era == "legacy":
                await context.session.send_resource_list_changed()
            await context.notify_resources_changed()
            return "touched"

        @server.resource("note://one")
        def note() -> str:
            return "a note"

        if era == "sse":
            return self.watch(server.sse_app())
        app = server.streamable_http_app(**http or {})
        return self.watch(only_legacy(app) if era == "legacy" else app)


class Authorizer(Watched):
    """Consents at once. A refresh token works once, and its reuse ends every sign-in."""

    def start(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.issued, self.lifetime, self.audience = [], 3600, None
        self.issuer = f"{self.origin}/"
        registration = ClientRegistrationOptions(enabled=True)
        routes = create_auth_routes(self, AnyHttpUrl(self.issuer), None, registration)
        return self.watch(Starlette(routes=routes))

    def grants(self, kind):
        return [each.fields for each in self.seen if each.fields.get("grant_type") == kind]

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code, asked = secrets.token_hex(16), params.model_dump() | {"scopes": params.scopes or []}
        self.codes[code] = provider.AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 600, **asked
        )
        back = {"code": code, "state": params.state, "iss": self.issuer}
        return provider.construct_redirect_uri(str(params.redirect_uri), **back)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def load_refresh_token(self, client, refresh_token):
        if refresh_token not in self.refresh:
            self.revoke_all()
        return self.refresh.pop(refresh_token, None)

    async def exchange_authorization_code(self, client, grant, scopes=None):
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        resource = grant.resource or self.audience
        about = {"client_id": client.client_id, "scopes": grant.scopes, "resource": resource}
        self.access[access] = provider.AccessToken(token=access, **about)
        self.refresh[refresh] = provider.RefreshToken(token=refresh, **about)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.lifetime)

    exchange_refresh_token = exchange_authorization_code

    async def verify_token(self, token):
        return self.access.get(token)

    def revoke_all(self):
        self.access.clear()
        self.refresh.clear()
