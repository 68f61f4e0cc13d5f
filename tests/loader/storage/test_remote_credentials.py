"""Where the settings of a bucket come from. The fixture leads every look-up to the mock."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from mock_store import ACCOUNT, BUCKET, KEY, Fault, MockStore, use_environment
from shardload import CheckpointError
from shardload.loader.storage.credentials import connect
from shardload.loader.storage.sources import locate


@pytest.fixture
def keyless(store, monkeypatch):
    store.put("run/config.json", b"{}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def signature(store, scheme="s3"):
    assert locate(f"{scheme}://{BUCKET}/run", {})[0].names() == ["config.json"]
    return store.requests[-1].headers.get("authorization")


def test_none_at_all(store, keyless, monkeypatch):
    with pytest.raises(CheckpointError, match=r"no credentials were found .* AWS_PROFILE"):
        signature(store)
    assert not store.requests
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert signature(store) is None


def test_a_profile_gives_keys_region_and_endpoint(store, keyless, monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        f"[profile work]\nregion = eu-north-1\nendpoint_url = {store.url}\n"
        "aws_access_key_id = dummyprofile\naws_secret_access_key = dummyprofilesecret\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "play")
    with pytest.raises(CheckpointError, match=r"profile \(play\) could not be found"):
        signature(store)
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_ENDPOINT", f"{store.url}/wrong")  # What would apply without it.
    assert "Credential=dummyprofile/" in signature(store)
    assert "/eu-north-1/s3/" in signature(store)


def test_the_role_of_a_container(store, keyless, monkeypatch):
    role = {"AccessKeyId": "dummyrole", "SecretAccessKey": "dummyrolesecret", "Token": "dummytoken"}
    answer = Fault(body=json.dumps(role | {"Expiration": "2999-01-01T00:00:00Z"}).encode())
    store.fault = lambda request: answer if request.key == "role" else None
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{store.url}/container/role")
    assert "Credential=dummyrole/" in signature(store)
    assert store.requests[-1].headers["x-amz-security-token"] == "dummytoken"


def use_profile(monkeypatch, tmp_path, text):
    (tmp_path / "config").write_text(f"[default]\n{text}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))


def test_a_profile_may_put_the_bucket_in_the_host_name(store, monkeypatch, tmp_path):
    store.put("run/config.json", b"{}")
    use_profile(monkeypatch, tmp_path, "s3 =\n  addressing_style = virtual")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://store.invalid")
    monkeypatch.setenv("http_proxy", store.url)  # So no name is looked up.
    assert locate(f"s3://{BUCKET}/run", {})[0].file("config.json").read(0, 2) == b"{}"
    assert {request.headers["host"] for request in store.requests} == {f"{BUCKET}.store.invalid"}


@pytest.mark.parametrize(
    ("region", "setting", "host"),
    [
        ("cn-north-1", "", "s3.cn-north-1.amazonaws.com.cn"),
        ("us-east-2", "use_fips_endpoint = true", "s3-fips.us-east-2.amazonaws.com"),
        ("eu-west-1", "use_dualstack_endpoint = true", "s3.dualstack.eu-west-1.amazonaws.com"),
        ("eu-west-1", "s3 =\n  use_accelerate_endpoint = true", "s3-accelerate.amazonaws.com"),
    ],
)
def test_amazons_other_endpoints(store, monkeypatch, tmp_path, region, setting, host):
    use_profile(monkeypatch, tmp_path, setting)
    monkeypatch.setenv("AWS_REGION", region)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config = connect(f"s3://{BUCKET}").options["config"]  # It asks nobody.
    assert config["endpoint"] == f"https://{BUCKET}.{host}"


def test_a_token_that_lasts_seconds_is_not_used_again(store, keyless, monkeypatch):
    given = []

    def give(request):
        if request.key == "role":
            given.append(f"dummytoken{len(given)}")
            expiry = datetime.now(UTC) + timedelta(minutes=1)
            role = {"AccessKeyId": "dummyrole", "SecretAccessKey": "dummyrolesecret"}
            role |= {"Token": given[-1], "Expiration": expiry.isoformat()}
            return Fault(body=json.dumps(role).encode())
        return request.headers["x-amz-security-token"] != given[-1] and Fault(400, "ExpiredToken")

    store.fault = give
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{store.url}/container/role")
    folder, _ = locate(f"s3://{BUCKET}/run", {})
    given.append("the last one has expired")
    assert folder.file("config.json").read(0, 2) == b"{}"


def test_googles_workload_identity_federation(store, keyless, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("dummysubject")
    pool = "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a"
    login = {
        "type": "external_account",
        "audience": f"{pool}/providers/b",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{store.url}/sts/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    monkeypatch.setenv("https_proxy", store.url)  # A request for Google would end here.
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    with pytest.raises(CheckpointError, match="the credentials for gs://models cannot be used"):
        signature(store, "gs")
    answer = Fault(body=json.dumps({"access_token": "dummyfederated", "expires_in": 3600}).encode())
    store.fault = lambda request: request.key == "token" and answer
    assert signature(store, "gs") == "Bearer dummyfederated"
    assert "CONNECT" not in {request.method for request in store.requests}


def test_the_settings_of_google_and_azure(store, keyless, monkeypatch):
    assert signature(store, "gs") == "Bearer dummy-google-token"
    assert signature(store, "az").startswith(f"SharedKey {ACCOUNT}:")
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT")
    with pytest.raises(CheckpointError, match="set AZURE_STORAGE_ACCOUNT"):
        signature(store, "az")
    stated = f"AccountName={ACCOUNT};SharedAccessSignature=sv=1&sig=dummysignature"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", stated)
    assert signature(store, "az") is None
    assert store.requests[-1].query["sig"] == "dummysignature"


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_identity_of_a_machine_or_none(store, keyless, monkeypatch, tmp_path, scheme):
    monkeypatch.setenv("HOME", str(tmp_path))  # Where gcloud keeps its login.
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    assert connect(f"az://{BUCKET}").store().config["msi_endpoint"].startswith(store.url)
    with pytest.raises(CheckpointError, match=f"no credentials were found for {scheme}://"):
        signature(store, scheme)
    token = {"access_token": "dummymachine", "expires_in": 3600, "expires_on": "32000000000"}
    answer = Fault(body=json.dumps(token).encode())
    store.fault = lambda request: None if "prefix" in request.query else answer
    assert signature(store, scheme) == "Bearer dummymachine"


def test_a_connection_string_may_name_another_cloud(store, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_SERVICE_ENDPOINT")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=me;EndpointSuffix=x.invalid")
    assert connect(f"az://{BUCKET}").endpoint == "https://me.blob.x.invalid"  # It asks nobody.


def test_a_developers_own_settings_do_not_reach_the_tests(store, monkeypatch, tmp_path):
    with closing(MockStore()) as trap:
        keys = "aws_access_key_id = own\naws_secret_access_key = own\n"
        login = {
            "type": "authorized_user",
            "client_id": "",
            "client_secret": "",
            "refresh_token": "",
        }
        for name, text in {
            ".aws/config": f"[default]\nendpoint_url = {trap.url}\n{keys}",
            ".aws/credentials": f"[default]\n{keys}",
            ".boto": f"[Credentials]\n{keys}",
            ".config/gcloud/application_default_credentials.json": json.dumps(login),
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("HOME", str(tmp_path))
        for name in "http_proxy", "https_proxy", "all_proxy", "aws_endpoint_url_s3":
            monkeypatch.setenv(name, trap.url)
            monkeypatch.setenv(name.upper(), trap.url)
        use_environment(store.environment(), monkeypatch)
        store.put("run/config.json", b"{}")
        assert f"Credential={KEY}/" in signature(store)
        assert signature(store, "gs") == "Bearer dummy-google-token"
        assert signature(store, "az").startswith(f"SharedKey {ACCOUNT}:")
        assert locate(store.address("http", "run"), {})[0].names() == ["config.json"]
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(CheckpointError, match="no credentials were found"):
            signature(store)
    assert not trap.requests
