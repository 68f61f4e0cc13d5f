"""The credentials, region and endpoint of a bucket, from where its provider's tools take them."""

import asyncio
import functools
import json
import os
import re
import selectors
import socket
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from shardload.loader.core.errors import CheckpointError, keep_secret, quote, redacting_logs
from shardload.loader.storage import remote_file, retry
from shardload.loader.storage.web import proxy_for

if TYPE_CHECKING:
    from obstore.store import GCSCredential, S3Credential

_CHUNK_BYTES = 1 << 20


class RedirectGuard:
    """A proxy on loopback, which passes connections for `hosts` on to `proxy`, and no others.

    obstore has no setting that keeps it from following a redirect to another host. It would pass on
    a session token, an encryption key and a signed query at once, and the Authorization header if
    that host redirects to itself. So every host but those that it needs gets this proxy, which
    hangs up. obstore takes only one proxy, so what must go through the user's is relayed to that.
    """

    def __init__(self, proxy: str, hosts: frozenset[str]) -> None:
        self._proxy, self._hosts = urlsplit(proxy), hosts
        self.refusals = 0
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        # obstore sends the login, so the guard gives other users of this machine nothing.
        login = "".join(self._proxy.netloc.rpartition("@")[:2])
        self.url = f"http://{login}127.0.0.1:{listener.getsockname()[1]}"
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())  # A fork would share epoll's.
        serving = asyncio.start_server(self._relay, sock=listener, limit=_CHUNK_BYTES)
        self._server = loop.create_task(serving)
        threading.Thread(target=loop.run_forever, name="redirect guard", daemon=True).start()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A client uses one connection for one host, so the first line decides."""
        with closing(writer), suppress(OSError, ValueError):
            line = await reader.readline()
            _, target, _ = line.decode().split()
            if urlsplit(target if "://" in target else f"//{target}").hostname not in self._hosts:
                self.refusals += 1
                return
            secure = self._proxy.scheme == "https"
            port = self._proxy.port or (443 if secure else 80)
            answers, requests = await asyncio.open_connection(
                self._proxy.hostname, port, ssl=secure, limit=_CHUNK_BYTES
            )
            requests.write(line)
            await asyncio.gather(_copy(reader, requests), _copy(answers, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()


def guard_for(addresses: Iterable[str]) -> tuple[RedirectGuard, dict[str, str]]:
    """With the options by which obstore's client reaches only the hosts of these addresses."""
    proxies = {urlsplit(address).hostname or "": proxy_for(address) for address in addresses}
    relayed = frozenset(host for host, proxy in proxies.items() if proxy)
    guard = _shared(os.getpid(), next(filter(None, proxies.values()), ""), relayed)
    return guard, {"proxy_url": guard.url, "proxy_excludes": ",".join(proxies.keys() - relayed)}


@functools.cache
def _shared(process: int, proxy: str, hosts: frozenset[str]) -> RedirectGuard:
    """A fork lacks its parent's thread, so each process has its own."""
    return RedirectGuard(proxy, hosts)


_AWS_CURE = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role; "
    "for a public bucket, set AWS_SKIP_SIGNATURE=true"
)
_GOOGLE_CURE = (
    "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`; "
    "for a public bucket, set GOOGLE_SKIP_SIGNATURE=true"
)
_AZURE_CURE = (
    "set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_CONNECTION_STRING, or "
    "AZURE_USE_AZURE_CLI=true after `az login`; for a public container, AZURE_SKIP_SIGNATURE=true"
)
_AZURE_SETTINGS = {  # obstore's name: a connection string's, and the Azure CLI's variable.
    "account_name": ("AccountName", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("AccountKey", "AZURE_STORAGE_KEY"),
    "sas_key": ("SharedAccessSignature", "AZURE_STORAGE_SAS_TOKEN"),
    "endpoint": ("BlobEndpoint", "AZURE_STORAGE_SERVICE_ENDPOINT"),
}
_SECRET_VARIABLES = (
    "AWS_SSE_CUSTOMER_KEY_BASE64",
    "GOOGLE_BEARER_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_KEY",
    "AZURE_STORAGE_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_CLIENT_SECRET",
)
# Where obstore gets its tokens, and the variables that name other places for that.
_MACHINE_IDENTITY = "http://169.254.169.254"
_GOOGLE_LOGINS = (
    *("https://accounts.google.com", "https://oauth2.googleapis.com"),
    *("http://metadata.google.internal", _MACHINE_IDENTITY),
)
_AZURE_LOGINS = ("https://login.microsoftonline.com", _MACHINE_IDENTITY)
_LOGIN_VARIABLE = re.compile(r"GCE_METADATA_\w+|(AZURE_\w+|IDENTITY|MSI)_(HOST|ENDPOINT|URL)")
_GOOGLE_KEYS = ("GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_OBSTORES_GOOGLE_LOGINS = ("service_account", "authorized_user")
# botocore renews credentials ten minutes before they expire, and obstore asks five minutes early.
_CREDENTIAL_LIFE = timedelta(minutes=9)
_UPLOAD_TIME = timedelta(minutes=5)


class CloudAccount(NamedTuple):
    url: str
    make_store: Callable[..., S3Store | GCSStore | AzureStore]
    options: dict[str, Any]
    cure: str
    """How to give credentials."""
    endpoint: str | None
    guard: RedirectGuard | None
    region: str | None = None
    bucket_url: str | None = None
    """Where S3 can be asked for the bucket's region."""

    def store(self, *, for_uploads: bool = False) -> S3Store | GCSStore | AzureStore:
        """An upload cannot begin anew as a read does, so obstore repeats its parts."""
        options = self.options
        if for_uploads:  # The server is silent for as long as a part takes to arrive.
            client = {k: v for k, v in options["client_options"].items() if k != "read_timeout"}
            pause = timedelta(seconds=retry.FIRST_PAUSE_SECONDS)
            options = options | {
                "client_options": client | {"timeout": _UPLOAD_TIME},
                "retry_config": {
                    "max_retries": retry.STORE.attempts - 1,
                    "retry_timeout": timedelta(seconds=retry.STORE.seconds),
                    "backoff": {"init_backoff": pause, "max_backoff": 30 * pause, "base": 2},
                },
            }
        with _checking_settings(self.url):
            return self.make_store(self.url.partition("://")[2], **options)

    @property
    def at(self) -> str:
        return f" at {self.endpoint}" if self.endpoint else ""

    def without_credentials(self) -> CheckpointError:
        return _without_credentials(self.url, self.cure)


def connect(url: str, region: str | None = None) -> CloudAccount:
    """`url` is a scheme and the name of a bucket. `region` overrides that of S3's settings."""
    for variable in _SECRET_VARIABLES:
        keep_secret(os.environ.get(variable))
    with _checking_settings(url):
        if url.startswith("s3:"):
            return _amazon(url, region)
        return _google(url) if url.startswith("gs:") else _azure(url)


@contextmanager
def _checking_settings(url: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, ValueError, OSError) as error:
        cause = quote(str(error).partition("\n")[0])
        raise CheckpointError(f"the settings for {url} cannot be used: {cause}") from None


def _amazon(url: str, region: str | None) -> CloudAccount:
    """obstore alone knows no profiles, so botocore finds everything, as it does for `aws`."""
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    session = Session()
    try:
        profile = session.get_scoped_config()
        region = region or _variable("AWS_REGION") or session.get_config_variable("region")
        region = region or "us-east-1"
        endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
        endpoint = _with_scheme(endpoint or _variable("AWS_ENDPOINT"), "https")
        name = url.removeprefix("s3://")
        unusual = _unusual_bucket_url(session, name, region, endpoint)
        base = unusual or endpoint
        options = _options(base, endpoint=base, aws_endpoint_url_s3=base, region=region)
        if unusual:  # obstore then adds nothing but the key.
            options["config"]["virtual_hosted_style_request"] = True
        if bundle := session.get_config_variable("ca_bundle"):
            options["client_options"]["root_certificate"] = Path(bundle).read_bytes()
        if _is_public("AWS"):
            options["config"]["skip_signature"] = True
        else:
            with redacting_logs("botocore", "urllib3"):
                credentials = session.get_credentials()
            if credentials is None:
                raise _without_credentials(url, _AWS_CURE)
            options["credential_provider"] = lambda: _current(credentials)
            _current(credentials)  # A role or a login that fails does so here, in its own words.
        guard = _confine(options, "AWS", endpoint and base)
    except (BotoCoreError, ClientError) as error:
        raise _unusable(url, error, _AWS_CURE) from None
    usual = f"{endpoint or f'https://s3.{region}.amazonaws.com'}/{name}"
    return CloudAccount(url, S3Store, options, _AWS_CURE, endpoint, guard, region, unusual or usual)


def _unusual_bucket_url(session: Any, name: str, region: str, endpoint: str | None) -> str | None:
    """For settings that obstore does not know. botocore takes a tenth of a second to answer."""
    from botocore import UNSIGNED
    from botocore.config import Config

    stated = session.get_config_variable("s3") or {}
    switches = [stated.get("use_accelerate_endpoint"), stated.get("use_dualstack_endpoint")]
    switches += map(session.get_config_variable, ("use_dualstack_endpoint", "use_fips_endpoint"))
    is_special = any(str(switch).lower() == "true" for switch in switches)
    is_elsewhere = re.match("cn-|eusc-|..-iso", region)  # These have other domains.
    if stated.get("addressing_style") != "virtual" and (
        endpoint or not (is_special or is_elsewhere)
    ):
        return None
    # In any other style, botocore would give the global endpoint, which only redirects.
    config = Config(signature_version=UNSIGNED, s3=stated | {"addressing_style": "virtual"})
    client = session.create_client("s3", region, endpoint_url=endpoint, config=config)
    address: str = client.generate_presigned_url("get_object", {"Bucket": name, "Key": "key"})
    return address.removesuffix("/key")


def _current(credentials: Any) -> "S3Credential":
    from botocore.credentials import RefreshableCredentials

    with redacting_logs("botocore", "urllib3"):
        now = credentials.get_frozen_credentials()
    life = _CREDENTIAL_LIFE
    if isinstance(credentials, RefreshableCredentials) and credentials.refresh_needed(life.seconds):
        life = timedelta()  # Their source gives short ones, so obstore must ask for each request.
    keep_secret(now.secret_key)
    keep_secret(now.token)
    return {
        "access_key_id": now.access_key.strip(),  # A mounted secret often ends in a newline.
        "secret_access_key": now.secret_key.strip(),
        "token": now.token and now.token.strip(),
        "expires_at": datetime.now(UTC) + life,
    }


def _google(url: str) -> CloudAccount:
    endpoint = _with_scheme(_variable("GOOGLE_BASE_URL"), "https")
    endpoint = endpoint or _with_scheme(_variable("STORAGE_EMULATOR_HOST"), "http")
    options = _options(endpoint, base_url=endpoint)
    guard = _confine(options, "GOOGLE", endpoint, *_GOOGLE_LOGINS)
    if not _is_public("GOOGLE") and (login := _federated_google_login()):
        options["credential_provider"] = _google_tokens(url, login)
    return CloudAccount(url, GCSStore, options, _GOOGLE_CURE, endpoint, guard)


def _federated_google_login() -> dict[str, Any] | None:
    """The default credentials, if they apply and are of a kind that obstore does not know."""
    if any(map(_variable, _GOOGLE_KEYS)):
        return None
    default = "~/.config/gcloud/application_default_credentials.json"
    path = _variable("GOOGLE_APPLICATION_CREDENTIALS") or os.path.expanduser(default)
    with suppress(OSError, ValueError):  # obstore says what is wrong with the file.
        login = json.loads(Path(path).read_bytes())
        if isinstance(login, dict) and login.get("type") not in _OBSTORES_GOOGLE_LOGINS:
            return login
    return None


def _google_tokens(url: str, login: dict[str, Any]) -> Callable[[], "GCSCredential"]:
    from google.auth import load_credentials_from_dict
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import Request

    def current() -> "GCSCredential":
        with redacting_logs("google", "urllib3"):
            if not credentials.valid:
                credentials.refresh(Request())
        keep_secret(credentials.token)
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": expiry}

    try:
        # Given the scopes at once, it would also ask Google for the project's name.
        with warnings.catch_warnings(action="ignore"):  # About files that come from strangers.
            unscoped, _ = load_credentials_from_dict(login)
        credentials = with_scopes_if_required(unscoped, _GOOGLE_SCOPES)
        current()
    except GoogleAuthError as error:
        raise _unusable(url, error, _GOOGLE_CURE) from None
    return current


def _azure(url: str) -> CloudAccount:
    pairs = (p.partition("=") for p in _variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    stated = {name.strip(): value for name, _, value in pairs}
    config = {
        name: stated.get(field) or _variable(variable)
        for name, (field, variable) in _AZURE_SETTINGS.items()
    }
    if not config["endpoint"] and (suffix := stated.get("EndpointSuffix")):  # Another cloud's.
        config["endpoint"] = f"https://{config['account_name']}.blob.{suffix.strip()}"
    config["msi_endpoint"] = _variable("AZURE_MSI_ENDPOINT")
    keep_secret(config["account_key"])
    keep_secret(config["sas_key"])
    if not (config["account_name"] or _variable("AZURE_STORAGE_ACCOUNT_NAME")):
        raise CheckpointError(f"{url} names only a container; set AZURE_STORAGE_ACCOUNT")
    endpoint = config["endpoint"] or _variable("AZURE_STORAGE_ENDPOINT") or None
    options = _options(endpoint, **config)
    guard = _confine(options, "AZURE", endpoint, *_AZURE_LOGINS)
    return CloudAccount(url, AzureStore, options, _AZURE_CURE, endpoint, guard)


def _options(address: str | None, /, **config: str | None) -> dict[str, Any]:
    stall = timedelta(seconds=remote_file.STALL_SECONDS)
    return {
        "config": {name: value for name, value in config.items() if value},
        "client_options": {
            "allow_http": (address or "").startswith("http://"),
            "connect_timeout": stall,
            "read_timeout": stall,
            "timeout": timedelta(hours=1),  # The default of 30 s would end slow, healthy requests.
        },
        "retry_config": {"max_retries": 0},  # retry.py does that, for every source.
    }


def _confine(
    options: dict[str, Any], provider: str, endpoint: str | None, *logins: str
) -> RedirectGuard | None:
    """A provider's own endpoint redirects only to the provider. Another may lead anywhere."""
    if not endpoint or _is_public(provider):
        return None
    names = filter(_LOGIN_VARIABLE.fullmatch, os.environ) if logins else ()
    stated = filter(None, (_with_scheme(_variable(name), "http") for name in names))
    guard, client_options = guard_for([endpoint, *logins, *stated])
    options["client_options"] |= client_options
    return guard


def _is_public(provider: str) -> bool:
    return _variable(f"{provider}_SKIP_SIGNATURE").lower() in ("1", "true", "yes", "on")


def _unusable(url: str, error: Exception, cure: str) -> CheckpointError:
    return CheckpointError(f"the credentials for {url} cannot be used: {quote(str(error))}; {cure}")


def _without_credentials(url: str, cure: str) -> CheckpointError:
    return CheckpointError(f"no credentials were found for {url}; {cure}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _with_scheme(endpoint: str | None, scheme: str) -> str | None:
    if not endpoint:
        return None
    return (endpoint if "://" in endpoint else f"{scheme}://{endpoint}").strip().rstrip("/")
