"""s3:// is set up as Amazon's own clients are, and copes with what only S3 does."""

import json
from functools import partial

import pytest

from cloud_servers import AWS_KEY_ID, AWS_SECRET, nowhere
from fault_proxy import Reply, forward

KEYS = f"aws_access_key_id = {AWS_KEY_ID}\naws_secret_access_key = {AWS_SECRET}\n"
PRINTED = json.dumps({"Version": 1, "AccessKeyId": AWS_KEY_ID, "SecretAccessKey": AWS_SECRET})
TEMPORARY = {
    "AccessKeyId": "temporary-id",
    "SecretAccessKey": "temporary-secret",
    "Token": "temporary-token",
    "Expiration": "2100-01-01T00:00:00Z",
}


@pytest.fixture
def uri(s3):
    s3.put("f", b"content")
    return s3 / "f"


@pytest.fixture
def keyless(plugbay, s3):
    """The command with an endpoint and no credentials, which reads the files in its `~/.aws`."""
    return plugbay.using(
        AWS_ENDPOINT_URL=s3.server, AWS_CONFIG_FILE=None, AWS_SHARED_CREDENTIALS_FILE=None
    )


def save(plugbay, name, text):
    path = plugbay.folder / "home/.aws" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def make_public(s3):
    grant = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    grant["Resource"] = f"arn:aws:s3:::{s3.name}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
    s3.client.put_bucket_policy(Bucket=s3.name, Policy=policy)


def test_options_outrank_the_environment(plugbay, s3, uri):
    wrong = plugbay.using(
        s3.variables(f"http://{nowhere()}"), AWS_SECRET_ACCESS_KEY="no", AWS_SESSION_TOKEN="no"
    )
    options = {"endpoint": s3.server, "access_key_id": AWS_KEY_ID, "secret_access_key": AWS_SECRET}
    options = [f"--option=object-store.s3.{key}={value}" for key, value in options.items()]

    assert wrong("fs", "cat", uri, *options).stdout == "content"
    for shown in [wrong("plugins", *options), wrong("plugins", "--json", *options)]:
        assert "s3.secret_access_key" in shown.stdout
        assert AWS_SECRET not in shown.stdout + shown.stderr


@pytest.mark.parametrize("spelling", ["{}\r", ' "{}"\n'])
def test_variables_may_keep_the_marks_of_an_environment_file(plugbay, s3, uri, spelling):
    untidy = {name: spelling.format(value) for name, value in s3.variables().items()}

    assert plugbay.using(untidy, AWS_PROFILE="")("fs", "cat", uri).stdout == "content"


@pytest.mark.parametrize(
    ("profile", "name", "text"),
    [
        (None, "credentials", f"[default]\n{KEYS}"),
        (None, "credentials", f"\ufeff# mine\n[default]\n{KEYS}".replace("\n", "\r\n")),
        ("work", "credentials", f"[default]\naws_access_key_id=no\n[work]\n{KEYS}"),
        ("my work", "config", f"[profile 'my work']\ns3 =\n  addressing_style = path\n{KEYS}"),
        ("work", "config", f"[profile work]\ncredential_process = echo '{PRINTED}'\n"),
    ],
    ids=["default", "saved on Windows", "named", "in config", "process"],
)
def test_a_profile_gives_credentials(keyless, uri, profile, name, text):
    save(keyless, name, text)

    assert keyless.using(AWS_PROFILE=profile)("fs", "cat", uri).stdout == "content"


@pytest.mark.parametrize(
    "text", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"]
)
def test_a_profile_gives_the_endpoint(keyless, s3, uri, text):
    save(keyless, "config", f"[default]\n{KEYS}{text.format(s3.server)}")
    # Were the profile ignored, this keeps the request from leaving the machine.
    guarded = keyless.using(AWS_ENDPOINT_URL=None, HTTPS_PROXY=f"http://{nowhere()}")

    assert guarded("fs", "cat", uri).stdout == "content"


def test_a_profile_that_signs_in_goes_through_the_aws_command(keyless, uri, tmp_path):
    save(keyless, "config", "[profile sso]\nsso_session = work\n")
    double = tmp_path / "aws"
    keyless = keyless.using(AWS_PROFILE="sso", PATH=str(tmp_path))
    assert "cannot run aws" in keyless.fails("fs", "cat", uri)
    double.write_text(f"#!/bin/sh\necho \"$@\" >>calls\necho '{PRINTED}'\n")
    double.chmod(0o755)

    assert keyless("fs", "cat", uri, uri).stdout == "content" * 2
    assert (tmp_path / "calls").read_text() == "configure export-credentials --profile=sso\n"


def test_expired_credentials_are_renewed(keyless, uri, tmp_path):
    expired = json.dumps(json.loads(PRINTED) | {"Expiration": "2001-01-01T00:00:00+00:00"})
    save(keyless, "config", f"[default]\ncredential_process = echo >>calls; echo '{expired}'\n")

    keyless("fs", "cat", uri, uri)

    assert len((tmp_path / "calls").read_text()) >= 2


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "had no credentials, so set AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": AWS_KEY_ID}, "lack the secret access key"),
        ({"AWS_ACCESS_KEY_ID": AWS_KEY_ID, "AWS_SECRET_ACCESS_KEY": "hunter2"}, "SignatureDoesNot"),
        ({"AWS_ACCESS_KEY_ID": "a\nb", "AWS_SECRET_ACCESS_KEY": "hunter2"}, "a line break"),
        ({"AWS_PROFILE": "absent"}, "no [profile absent]"),
        ({"AWS_ENDPOINT_URL": "localhost:9000"}, "with its http:// or https://"),
        ({"AWS_ENDPOINT_URL": f"http://me:hunter2@{nowhere()}"}, "leave out the user"),
        ({"AWS_ENDPOINT_URL": f"http://{nowhere()}"}, "cannot connect"),
        ({"AWS_REGION": "US East"}, "region's code"),
    ],
)
@pytest.mark.parametrize("command", ["cat", "stat"])
def test_a_wrong_setting_is_explained(keyless, uri, command, variables, words):
    message = keyless.using(variables).fails("fs", command, uri)

    assert words in message
    assert "hunter2" not in message


def test_a_private_certificate_is_trusted_through_the_ca_bundle(plugbay, s3, uri, serve, tmp_path):
    proxy = serve(partial(forward, s3.server), tmp_path / "root.pem")
    plugbay = plugbay.using(s3.variables(proxy.url))

    assert "certificate" in plugbay.fails("fs", "cat", uri)
    assert plugbay.using(AWS_CA_BUNDLE="root.pem")("fs", "cat", uri).stdout == "content"


def test_a_secret_that_the_server_repeats_is_hidden(plugbay, s3, uri, serve):
    def repeat(request):
        token = request.headers["x-amz-security-token"]
        return Reply(400, f"<Error><Code>Bad</Code><Message>not {token}</Message></Error>".encode())

    plugbay = plugbay.using(s3.variables(serve(repeat).url), AWS_SESSION_TOKEN="hunter2")
    done = plugbay.attempt("fs", "cat", uri, "-vvv")

    assert "Bad not" in done.stderr
    assert "hunter2" not in done.stderr


def test_a_public_object_needs_no_credentials_and_no_right_to_list(keyless, s3, uri):
    make_public(s3)
    wrong = keyless.using(s3.variables(), AWS_SECRET_ACCESS_KEY="wrong")

    keyless("fs", "cp", uri, "f")

    assert (keyless.folder / "f").read_bytes() == b"content"
    assert wrong("fs", "cat", uri, "--option=object-store.s3.anonymous=true").stdout == "content"


def test_a_metadata_server_that_hangs_is_asked_once(keyless, s3, uri, serve):
    make_public(s3)
    metadata = serve(None)
    metadata.answer = metadata.hang
    keyless = keyless.using(
        AWS_EC2_METADATA_DISABLED=None, AWS_EC2_METADATA_SERVICE_ENDPOINT=metadata.url
    )

    assert keyless("fs", "cat", uri, uri, uri).stdout == "content" * 3
    assert len(metadata.requests) == 1


@pytest.mark.parametrize("source", ["instance", "container", "web identity"])
def test_temporary_credentials_are_fetched_once_and_used(plugbay, moto, serve, source):
    def issue(request):
        if request.method == "POST":
            fields = TEMPORARY | {"SessionToken": TEMPORARY["Token"]}
            xml = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
            for name in ["Credentials", "AssumeRoleWithWebIdentityResult", "Response"]:
                xml = f"<{name}>{xml}</{name}>"
            return Reply(200, xml.encode())
        return Reply(200, json.dumps(TEMPORARY).encode() if "role" in request.path else b"role")

    moto.put("f", b"content")
    issuer, proxy = serve(issue), serve(partial(forward, moto.server))
    (plugbay.folder / "token").write_text("signed-by-the-cluster")
    variables = {
        "instance": {
            "AWS_EC2_METADATA_DISABLED": None,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": issuer.url,
        },
        "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{issuer.url}/role"},
        "web identity": {
            "AWS_ROLE_ARN": "arn:aws:iam::1:role/r",
            "AWS_WEB_IDENTITY_TOKEN_FILE": "token",
            "AWS_ENDPOINT_URL_STS": issuer.url,
        },
    }[source]

    plugbay.using(variables, AWS_ENDPOINT_URL=proxy.url)("fs", "cat", moto / "f", moto / "f")

    assert {it.headers["x-amz-security-token"] for it in proxy.requests} == {"temporary-token"}
    assert len(issuer.requests) == (3 if source == "instance" else 1)


@pytest.mark.parametrize("named_in", ["header", "body"])
def test_a_bucket_in_another_region_is_found_and_remembered(plugbay, s3, uri, serve, named_in):
    def is_right(request):
        return "/eu-west-3/s3/" in request.headers["authorization"]

    def regional(request):
        if is_right(request):
            return forward(s3.server, request)
        if named_in == "header":
            return Reply(301, headers={"x-amz-bucket-region": "eu-west-3"})
        error = "<Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region>"
        return Reply(400, f"<Error>{error}</Error>".encode())

    proxy = serve(regional)

    plugbay.using(s3.variables(proxy.url))("fs", "cp", uri, s3 / "g")

    assert s3.get("g") == b"content"
    rights = list(map(is_right, proxy.requests))
    assert rights == sorted(rights)


def test_requester_pays_is_sent_only_when_asked_for(plugbay, s3, uri, serve):
    proxy = serve(partial(forward, s3.server))

    for value in ["false", "true"]:
        option = f"--option=object-store.s3.requester_pays={value}"
        proxy.requests.clear()
        plugbay.using(s3.variables(proxy.url))("fs", "cat", uri, option)
        assert {"x-amz-request-payer" in it.headers for it in proxy.requests} == {value == "true"}


def test_a_copy_stays_on_the_server_and_a_failure_inside_a_200_stops_a_move(
    plugbay, s3, uri, serve
):
    failure = Reply(200, b"  <Error><Code>InternalError</Code></Error>")
    proxy = serve(lambda it: failure if it.method == "PUT" else forward(s3.server, it))
    plugbay = plugbay.using(s3.variables(proxy.url))

    message = plugbay.fails("fs", "mv", uri, s3 / "g", "--option=object-store.retries=1")

    assert "InternalError" in message
    assert s3.contents() == {"f": b"content"}
    puts = [it for it in proxy.requests if it.method == "PUT"]
    assert [it.headers["x-amz-copy-source"] for it in puts] == [f"/{s3.name}/f"] * 2


def test_a_key_that_a_bulk_delete_leaves_is_named(plugbay, s3, serve):
    s3.put("d/a", b"")
    s3.put("d/b", b"")
    error = "<Error><Key>d/b</Key><Code>AccessDenied</Code></Error>"
    failure = Reply(200, f"<DeleteResult>{error}</DeleteResult>".encode())
    proxy = serve(lambda it: failure if "delete" in it.query else forward(s3.server, it))

    message = plugbay.using(s3.variables(proxy.url)).fails("fs", "rm", "-r", s3 / "d")

    assert "d/b" in message
    assert "AccessDenied" in message
