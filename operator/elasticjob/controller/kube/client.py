"""Makes requests to the API server. No other module makes any through the `kubernetes` client.

Bodies are plain JSON, because the client's typed models reject valid pods.
"""

import copy
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import aiohttp
from kubernetes.aio import client, config, watch

from elasticjob.api.job import API_VERSION, PLURAL
from elasticjob.api.model import Json

_TIMEOUT = 10
_WATCH_SILENCE = 150  # a bookmark comes each minute
_AUTH = ["BearerToken"]
_GROUPS = {
    PLURAL: API_VERSION,
    "leases": "coordination.k8s.io/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "endpointslices": "discovery.k8s.io/v1",
}

Permit = Callable[[str], AbstractAsyncContextManager[object]]


class ApiError(Exception):
    """A request failed. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    @property
    def transient(self) -> bool:
        """Whether the same request may well succeed later."""
        return self.status in (0, 401, 408, 409, 429) or self.status >= 500


class RefusedError(Exception):
    """The API server won't do what a job needs, and asking again at once would not help."""

    @classmethod
    def or_transient(cls, error: ApiError) -> Exception:
        """Returns an `ApiError` if the error is transient, and otherwise a `RefusedError`.

        An admission webhook that is down gives a 500. That counts as a refusal, so that the user hears of it.
        """
        is_transient = error.transient and "webhook" not in str(error)
        return ApiError(error.status, str(error), error.headers) if is_transient else cls(str(error))


class NoCredentialsError(Exception):
    """Neither a kubeconfig nor a service account can be used."""


@dataclass(frozen=True)
class Credentials:
    """The API server's address and the operator's identity, in the form that kopf takes."""

    server: str
    ca_path: str | None
    insecure: bool
    token: str | None
    certificate_path: str | None
    private_key_path: str | None

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


def api_version(plural: str) -> str:
    return _GROUPS.get(plural, "v1")


def path(plural: str, namespace: str | None, name: str = "", version: str = "") -> str:
    """Returns the URL path of an object or, without a name, of all objects of that kind in the namespace.

    The namespace is None for a cluster-scoped kind. Every name gets into a path here or in `path_in`.
    """
    version = version or api_version(plural)
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    scope = root if namespace is None else path_in(f"{root}/namespaces", namespace)
    return path_in(f"{scope}/{plural}", name) if name else f"{scope}/{plural}"


def path_in(collection: str, name: str) -> str:
    """Adds a name to a collection's path. The name may come from a user, and the request has the operator's rights.

    Like client-go, this refuses the names that quoting can't make safe: the API server unquotes a path before it splits
    it.
    """
    if name in (".", "..") or "/" in name or "%" in name:
        raise RefusedError(f"{name!r:.300} can't be a name in {collection.rpartition('/')[2]}.")
    return f"{collection}/{quote(name, safe='')}"


class Kube:
    """A client of the API server. Every failure of a request becomes an `ApiError`."""

    def __init__(self, configuration: Any, kubeconfig: Path | None) -> None:
        self._configuration, self._kubeconfig = configuration, kubeconfig
        self._client = client.ApiClient(configuration)
        self._permit: Permit = nullcontext

    @classmethod
    async def connect(cls, kubeconfig: Path | None) -> Self:
        """Logs in with the given kubeconfig, or else the pod's service account. Never with the user's default."""
        # Like kopf's watches, it ignores HTTPS_PROXY. Looking for one took a third of each request's time.
        configuration = client.Configuration(client_session_kwargs={"trust_env": False})
        try:
            await _load(configuration, kubeconfig)
            return cls(configuration, kubeconfig)
        except Exception as error:  # the loaders let YAML, type and file errors through
            where = f"cannot use the kubeconfig {kubeconfig}" if kubeconfig else "not in a pod; pass --kubeconfig"
            raise NoCredentialsError(f"{where}: {error}") from error

    def throttled_by(self, permit: Permit) -> Self:
        """Returns a client on the same connections, which makes each request inside `permit(method)`."""
        throttled = copy.copy(self)
        throttled._permit = permit
        return throttled

    async def reread_credentials(self) -> None:
        with suppress(Exception):  # a file that is being replaced will be complete at the next try
            await _load(self._configuration, self._kubeconfig)

    async def close(self) -> None:
        await self._client.close()

    async def credentials(self) -> Credentials:
        settings = self._configuration
        header = await settings.get_api_key_with_prefix("BearerToken")
        return Credentials(
            server=settings.host,
            ca_path=settings.ssl_ca_cert,
            insecure=not settings.verify_ssl,
            token=header.split()[-1] if header else None,
            certificate_path=settings.cert_file,
            private_key_path=settings.key_file,
        )

    async def get(self, where: str, **query: str) -> Json | None:
        """Returns the object, or None if there is none."""
        try:
            return await self.send("GET", where, query=query)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def send(
        self,
        method: str,
        where: str,
        body: Any = None,
        query: Mapping[str, str] | None = None,
        seconds: float = _TIMEOUT,
    ) -> Json:
        """Makes a request whose answer is JSON."""
        answer: Json = json.loads(await self.request(method, where, body, query, seconds))
        return answer

    async def delete(self, where: str, uid: str, grace_seconds: int | None = None) -> Json | None:
        """Deletes the object with that UID, never a later one of the same name. Returns None if it was already gone."""
        options: Json = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        try:
            return await self.send("DELETE", where, options)
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise

    async def request(
        self,
        method: str,
        where: str,
        body: Any = None,
        query: Mapping[str, str] | None = None,
        seconds: float = _TIMEOUT,
    ) -> bytes:
        """Makes a request, and returns the answer's bytes."""
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            request = await self._client.param_serialize(
                method,
                where,
                query_params=list((query or {}).items()),
                header_params={"Accept": "application/json, */*", "Content-Type": content},
                body=body,
                auth_settings=_AUTH,
            )
            async with self._permit(method):
                response = await self._client.call_api(*request, _request_timeout=seconds)
                data: bytes = await response.read()
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise ApiError(0, f"{method} {where}: {error!r}") from error
        if response.status == 401:
            await self.reread_credentials()
        if response.status >= 400:
            raise _error(response.status, response.headers, data)
        return data

    async def watch(
        self, where: str, query: Mapping[str, str], since: int, on_open: Callable[[], None]
    ) -> AsyncGenerator[Json, None]:
        """Yields the events after that resourceVersion, and goes on from the last one if the server ends the watch.

        It has a connection of its own, so that no request ever waits behind it.
        """
        timeout = aiohttp.ClientTimeout(connect=_TIMEOUT, sock_read=_WATCH_SILENCE)

        async def open_watch(resource_version: str, **_: Any):  # type: ignore[no-untyped-def]  # or events get its type
            asked = {**query, "watch": "true", "allowWatchBookmarks": "true", "resourceVersion": resource_version}
            request = await own.param_serialize("GET", where, query_params=[*asked.items()], auth_settings=_AUTH)
            response = await own.call_api(*request, _request_timeout=timeout)
            if response.status >= 400:
                raise _error(response.status, response.headers, await response.read())
            on_open()
            return response.response

        try:
            async with client.ApiClient(self._configuration) as own, watch.Watch() as events:
                async for event in events.stream(open_watch, resource_version=str(since)):
                    if isinstance(event, str):
                        raise ApiError(0, f"watching {where}: an event was cut off")
                    yield event
        except client.ApiException as error:
            raise ApiError(error.status, error.reason) from error
        except (aiohttp.ClientError, TimeoutError, OSError, UnicodeDecodeError) as error:
            raise ApiError(0, f"watching {where}: {error!r}") from error

    @asynccontextmanager
    async def port_forward(
        self, namespace: str, pod: str, port: int
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse[bool]]:
        credentials = await self.credentials()
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(connect=_TIMEOUT)) as session,
            session.ws_connect(
                f"{credentials.server}{path('pods', namespace, pod)}/portforward?ports={port}",
                protocols=["v4.channel.k8s.io"],
                headers=credentials.headers,
                ssl=self._client.rest_client.ssl_context,
            ) as socket,
        ):
            yield socket


def _error(status: int, headers: Mapping[str, str], answer: bytes) -> ApiError:
    message = answer[:1000].decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        message = json.loads(answer)["message"]
    return ApiError(status, message, headers)


async def _load(configuration: Any, kubeconfig: Path | None) -> None:
    if kubeconfig:
        await config.load_kube_config(str(kubeconfig), client_configuration=configuration)
    else:
        config.load_incluster_config(client_configuration=configuration)
