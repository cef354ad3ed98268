//! Finding AWS credentials, in the order that Amazon's own clients look.

use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Config, AwsCredential};
use plugbay_api::{Error, Host, Result};

use super::process::Process;
use super::profile::Profile;
use super::{ANONYMOUS, KEY_ID, PROFILE, SECRET, TOKEN};
use crate::call::Link;
use crate::identity::{Connector, Identity, Provider, few_retries, unusable};
use crate::setting::variable;

type Found = Identity<AwsCredential>;

/// What marks a profile whose credentials only the AWS command line can get.
const SIGN_INS: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "login_session"];

pub fn find(host: &Host, link: &Link, profile: &Profile, region: &str) -> Result<Found> {
    if ANONYMOUS.is_on(host)? {
        return Ok(Identity::anonymous());
    }
    let options = [KEY_ID.option(host)?, SECRET.option(host)?, TOKEN.option(host)?];
    if let Some(found) = keys("the options", options)? {
        return Ok(found);
    }
    // A profile that an option names outranks the environment.
    if PROFILE.option(host)?.is_none() {
        let variables = [KEY_ID.inherited(), SECRET.inherited(), TOKEN.inherited()];
        if let Some(found) = keys("the AWS_ variables", variables)? {
            return Ok(found);
        }
        let role = ["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_SESSION_NAME"];
        if let Some(provider) = web_identity(link, region, role.map(variable))? {
            return Ok(Identity::given("AWS_WEB_IDENTITY_TOKEN_FILE", provider));
        }
    }
    of_profile(link, profile, region)?.map_or_else(|| of_machine(link), Ok)
}

/// An id, a secret and a token are never taken from different sources.
fn keys(source: &str, values: [Option<String>; 3]) -> Result<Option<Found>> {
    match values {
        [Some(key_id), Some(secret_key), token] => {
            let provider =
                StaticCredentialProvider::new(AwsCredential { key_id, secret_key, token });
            Ok(Some(Identity::given(source, Arc::new(provider))))
        }
        [None, None, _] => Ok(None),
        [id, ..] => {
            let lacking = if id.is_some() { "secret access key" } else { "access key id" };
            Err(Error::invalid(format!("the credentials from {source} lack the {lacking}")))
        }
    }
}

fn of_profile(link: &Link, profile: &Profile, region: &str) -> Result<Option<Found>> {
    let source = format!("the AWS profile {:?}", profile.name);
    let role = ["role_arn", "web_identity_token_file", "role_session_name"];
    if let Some(provider) = web_identity(link, region, role.map(|key| profile.get(key)))? {
        return Ok(Some(Identity::given(source, provider)));
    }
    if SIGN_INS.iter().any(|key| profile.get(key).is_some()) {
        let name = format!("--profile={}", profile.name);
        let process = Process::new("aws", &["configure", "export-credentials", &name]);
        let source = format!("`aws configure export-credentials` for {source}");
        return Ok(Some(Identity::given(source, Arc::new(process))));
    }
    let stored = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
    Ok(keys(&source, stored.map(|key| profile.get(key)))?.or_else(|| {
        let process = Process::new("sh", &["-c", &profile.get("credential_process")?]);
        Some(Identity::given(format!("the credential_process of {source}"), Arc::new(process)))
    }))
}

fn web_identity(
    link: &Link,
    region: &str,
    [role, token_file, session]: [Option<String>; 3],
) -> Result<Option<Provider<AwsCredential>>> {
    if role.is_none() || token_file.is_none() {
        return Ok(None);
    }
    let settings = [
        (Config::RoleArn, role),
        (Config::WebIdentityTokenFile, token_file),
        (Config::RoleSessionName, session),
        (Config::Region, Some(region.into())),
        (Config::StsEndpoint, variable("AWS_ENDPOINT_URL_STS").or(variable("AWS_ENDPOINT_URL"))),
    ];
    provider(Connector(link.client.clone()), settings).map(Some)
}

/// The credentials of the container or the virtual machine that this runs in.
fn of_machine(link: &Link) -> Result<Found> {
    let direct = || Connector::direct(&link.engine);
    let relative = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    let full = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
    if relative.is_some() || full.is_some() {
        // Given a URL and no token file, object_store would ask the instance's server instead.
        let token_file = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
        let settings = [
            (Config::ContainerCredentialsRelativeUri, relative),
            (Config::ContainerCredentialsFullUri, full),
            (Config::ContainerAuthorizationTokenFile, token_file.or(Some("/dev/null".into()))),
        ];
        return Ok(Identity::given("the container's endpoint", provider(direct()?, settings)?));
    }
    if variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
        return Ok(Identity::anonymous());
    }
    let endpoint = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT");
    let endpoint = endpoint.map(|it| it.trim_end_matches('/').into());
    Ok(Identity::ambient(provider(direct()?, [(Config::MetadataEndpoint, endpoint)])?))
}

/// object_store hands out its providers only from a store that it has built.
fn provider(
    connector: Connector,
    settings: impl IntoIterator<Item = (Config, Option<String>)>,
) -> Result<Provider<AwsCredential>> {
    let builder = AmazonS3Builder::new().with_bucket_name("unused").with_retry(few_retries());
    let settings = settings.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let builder = settings.fold(builder, |builder, (key, value)| builder.with_config(key, value));
    Ok(Arc::clone(builder.with_http_connector(connector).build().map_err(unusable)?.credentials()))
}
