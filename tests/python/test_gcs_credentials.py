"""How gs:// finds its endpoint and credentials, against the double's loopback token endpoints."""

import base64
import json

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from cloud_servers import nowhere
from gcs_double import serve

REFRESH, SUBJECT, CLIENT = "dummy-refresh-token", "dummy-subject-token", "dummy-client-secret"
TOKEN, METADATA, STORAGE = "POST /token", "/computeMetadata", "/storage/v1"


@pytest.fixture
def cat(gcs_double, gcs):
    """The arguments that print a private object."""
    gcs.put("f", b"content")
    gcs_double.set(private=True, secrets=[REFRESH, SUBJECT])
    options = [f"--option=gcs.endpoint={gcs_double.url}", "--option=gcs.retry_delay=0.001"]
    return ["fs", "cat", gcs / "f", *options]


def user(server):
    return {
        "type": "authorized_user",
        "client_id": "dummy-id",
        "client_secret": CLIENT,
        "refresh_token": REFRESH,
        "token_uri": f"{server}/token",
    }


def impersonation(server):
    url = f"{server}/v1/projects/-/serviceAccounts/robot@example.invalid:generateAccessToken"
    return {"service_account_impersonation_url": url}


def workload(server):
    return {
        "type": "external_account",
        "audience": "dummy-audience",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server}/token",
        "credential_source": {"file": "subject"},
    }


KINDS = {
    "user": user,
    "workload": workload,
    "workload-as-service-account": lambda at: {**workload(at), **impersonation(at)},
    "workforce-user": lambda at: {
        **user(at),
        "type": "external_account_authorized_user",
        "audience": "dummy-audience",
        "token_url": f"{at}/token",
    },
    "impersonated": lambda at: {
        "type": "impersonated_service_account",
        "source_credentials": user(at),
        **impersonation(at),
    },
}


def signed_in(plugbay, credentials):
    (plugbay.folder / "subject").write_text(SUBJECT)
    (plugbay.folder / "key.json").write_text(json.dumps(credentials))
    return plugbay.using(GOOGLE_APPLICATION_CREDENTIALS="key.json")


def on_a_machine(plugbay, gcs_double):
    return plugbay.using(GCE_METADATA_HOST=gcs_double.url.removeprefix("http://"))


def bearers(gcs_double):
    return {request.headers.get("authorization") for request in gcs_double.log(STORAGE)}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_file_gets_one_token_despite_a_failure(plugbay, gcs_double, cat, kind):
    gcs_double.fail(TOKEN, 503)

    done = signed_in(plugbay, KINDS[kind](gcs_double.url))(*cat, cat[2])

    assert done.stdout == "content" * 2
    assert len(bearers(gcs_double)) == 1


def test_a_service_account_signs_its_own_token(plugbay, gcs_double, cat):
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "dummy",
        "client_email": "robot@example.invalid",
        "private_key_id": "dummy-key",
        "private_key": pem.decode(),
        "token_uri": f"{gcs_double.url}/token",
    }

    assert signed_in(plugbay, account)(*cat).stdout == "content"

    (bearer,) = bearers(gcs_double)
    signed, _, signature = bearer.removeprefix("Bearer ").rpartition(".")
    signature = base64.urlsafe_b64decode(signature + "==")
    key.public_key().verify(signature, signed.encode(), padding.PKCS1v15(), hashes.SHA256())
    claims = json.loads(base64.urlsafe_b64decode(signed.split(".")[1] + "=="))
    assert claims["iss"] == "robot@example.invalid"
    assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"

    signed_in(plugbay, {**account, "private_key": pem.decode().replace("\n", "\\n")})(*cat)
    broken = {**account, "private_key": pem.decode().replace("\n", "")}
    message = signed_in(plugbay, broken).fails(*cat)
    assert "key.json" in message and "private key" in message
    assert pem.decode().splitlines()[3] not in message and len(message) < 400


def test_the_metadata_server_is_the_last_resort(plugbay, gcs_double, cat):
    gcs_double.fail(METADATA, 503)

    assert on_a_machine(plugbay, gcs_double)(*cat).stdout == "content"
    assert len(gcs_double.log(METADATA)) == 2


def test_a_file_is_found_wherever_users_keep_it(plugbay, gcs_double, cat):
    text = json.dumps(user(gcs_double.url), indent=2)
    folder = plugbay.folder / "home/.config/gcloud"
    folder.mkdir(parents=True)
    (folder / "application_default_credentials.json").write_text(text)
    (plugbay.folder / "home/my key.json").write_text(text, encoding="utf-8-sig", newline="\r\n")

    plugbay.using(GOOGLE_APPLICATION_CREDENTIALS="")(*cat)
    homeless = plugbay.using(HOME=str(plugbay.folder))
    homeless.using(CLOUDSDK_CONFIG=str(folder))(*cat)
    homeless(*cat, f"--option=gcs.credentials={text}")
    outranked = plugbay.using(GOOGLE_APPLICATION_CREDENTIALS="absent")
    outranked(*cat, "--option=gcs.credentials=~/my key.json")
    token = gcs_double.log(STORAGE)[0].headers["authorization"].removeprefix("Bearer ")
    outranked(*cat, f"--option=gcs.token={token}\n")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (f'{{"refresh_token": "{REFRESH}"', "not JSON"),
        (f'{{"installed": {{"client_secret": "{CLIENT}"}}}}', '"type"'),
        (f'{{"type": "authorized_user", "refresh_token": "{REFRESH}"}}', "client_id"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted(plugbay, gcs_double, cat, content, words):
    if content:
        (plugbay.folder / "key.json").write_text(content)

    message = plugbay.using(GOOGLE_APPLICATION_CREDENTIALS="key.json").fails(*cat)

    assert "key.json (from GOOGLE_APPLICATION_CREDENTIALS)" in message and words in message
    assert "dummy-" not in message
    assert gcs_double.log() == []


def test_a_hung_metadata_server_is_asked_once_and_public_objects_read(plugbay, gcs_double, cat):
    gcs_double.fail(METADATA, "hold", times=None)
    gcs_double.set(private=False)

    assert on_a_machine(plugbay, gcs_double)(*cat, cat[2], cat[2]).stdout == "content" * 3
    assert (len(gcs_double.log(METADATA)), bearers(gcs_double)) == (1, {None})


def test_a_private_object_without_credentials_says_how_to_get_some(plugbay, cat):
    assert "gcloud auth application-default login" in plugbay.fails(*cat)


def test_a_hung_token_endpoint_is_an_error_that_is_remembered(plugbay, gcs_double, cat):
    gcs_double.fail(TOKEN, "hold", times=None)

    message = signed_in(plugbay, user(gcs_double.url)).fails(*cat, cat[2], "--option=gcs.timeout=1")

    assert message.count("no access token from key.json") == 2
    assert (len(gcs_double.log(TOKEN)), gcs_double.log(STORAGE)) == (1, [])


@pytest.mark.parametrize("kind", ["user", "workload"])
def test_a_refused_grant_is_explained_without_its_secret(plugbay, gcs_double, cat, kind):
    gcs_double.set(secrets=[])

    message = signed_in(plugbay, KINDS[kind](gcs_double.url)).fails(*cat)

    assert "invalid_grant" in message and "gcloud auth" in message
    assert "dummy-" not in message


def test_no_secret_shows_even_if_the_server_repeats_it(plugbay, gcs_double, gcs, cat):
    given = [*cat[3:], "-vvv", f"--option=gcs.credentials={json.dumps(user(gcs_double.url))}"]
    (plugbay.folder / "f").write_bytes(bytes(9 * 2**20))
    gcs_double.fail("PUT", 503)
    gcs_double.fail("PUT", 403)

    runs = [
        plugbay.attempt(*command, *given)
        for command in [("fs", "cp", "f", gcs / "g"), ("plugins",), ("plugins", "--json")]
    ]

    shown = "".join(run.stdout + run.stderr for run in runs)
    assert "503" in shown and "403" in shown and "credentials" in shown
    for secret in [REFRESH, CLIENT, "double-token", "double-session"]:
        assert secret not in shown


def test_a_redirect_is_not_followed(plugbay, gcs_double, cat):
    with serve() as other:
        gcs_double.fail(STORAGE, {"redirect": f"{other.url}/f?signature=dummy-signature"})

        message = signed_in(plugbay, user(gcs_double.url)).fails(*cat)

        assert other.log() == []
    assert other.url in message and "dummy-signature" not in message


@pytest.mark.parametrize("spelling", ["http://{}", "{}", "http://{}/", " http://{}/storage/v1/\n"])
def test_an_emulator_gets_no_credentials(plugbay, gcs_double, gcs, spelling):
    gcs.put("f", b"content")
    emulator = spelling.format(gcs_double.url.removeprefix("http://"))
    emulated = signed_in(plugbay, user(gcs_double.url)).using(STORAGE_EMULATOR_HOST=emulator)

    assert emulated("fs", "cat", gcs / "f").stdout == "content"
    assert (gcs_double.log(TOKEN), bearers(gcs_double)) == ([], {None})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "cannot connect to http://127.0.0.1"),
        (["endpoint=http://me:dummy-password@{}"], "option endpoint"),
        (["anonymous=maybe"], "option anonymous"),
        (["anonymous=yes", "token=dummy-token"], "only one of"),
        (["timeout=0"], "option timeout"),
        (["connections=0"], "option connections"),
    ],
)
def test_a_bad_setting_is_named(plugbay, options, words):
    given = [f"--option=gcs.{option.format(nowhere())}" for option in options]

    message = plugbay.using(STORAGE_EMULATOR_HOST=nowhere()).fails("fs", "ls", "gs://b", *given)

    assert words in message and "dummy-" not in message
