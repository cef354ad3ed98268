//! The plugin's own options, and the environment variables that stand in for them.

use std::env;

use plugbay_api::{Error, Host, Registrar, Result};
use plugbay_remote::Switch;
use reqwest::Url;

use crate::identity::Identity;

const ENDPOINT: &str = "https://storage.googleapis.com";
const EMULATOR: &str = "STORAGE_EMULATOR_HOST";
const TEMPORARY_PREFIX: &str = ".plugbay-tmp/";

pub struct Settings {
    /// What stands before `/storage/v1`.
    pub endpoint: Url,
    pub user_project: Option<String>,
    /// Unset, it is decided for each bucket.
    pub parallel_uploads: Option<bool>,
    pub temporary_prefix: String,
}

/// An environment variable. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().and_then(filled)
}

fn filled(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

impl Settings {
    pub fn declare(registrar: &mut Registrar) -> Result<()> {
        let credentials =
            "A credentials file or its JSON (default: application default credentials)";
        registrar.secret_option("credentials", credentials)?;
        registrar.secret_option("token", "An OAuth access token, used as it is")?;
        [
            ("anonymous", "Send no credentials (default false)"),
            ("endpoint", &format!("The service's URL (default ${EMULATOR}, or {ENDPOINT})")),
            ("user_project", "The project that pays for requests to a requester-pays bucket"),
            (
                "parallel_uploads",
                "Send large files as parallel parts (default: where the bucket suits that)",
            ),
            (
                "temporary_prefix",
                &format!("Where in the bucket parts and appends wait (default {TEMPORARY_PREFIX})"),
            ),
        ]
        .into_iter()
        .try_for_each(|(key, description)| registrar.option(key, description))
    }

    pub fn read(host: &Host) -> Result<(Self, Identity)> {
        let text = |key| host.option::<String>(key).map(|value| value.and_then(filled));
        let switch = |key| host.option::<Switch>(key).map(|value| value.map(|it| it.0));
        let (endpoint, is_emulated) = match (text("endpoint")?, variable(EMULATOR)) {
            (Some(option), _) => (endpoint("option endpoint", &option, "https")?, false),
            (None, Some(emulator)) => (endpoint(EMULATOR, &emulator, "http")?, true),
            (None, None) => (endpoint("the default endpoint", ENDPOINT, "https")?, false),
        };
        let identity = match (switch("anonymous")?, text("token")?, text("credentials")?) {
            (Some(true), None, None) => Identity::Anonymous("option anonymous is set"),
            (None, None, None) if is_emulated => {
                Identity::Anonymous("STORAGE_EMULATOR_HOST is set")
            }
            (_, None, None) => Identity::application_default()?,
            (None | Some(false), Some(token), None) => Identity::Token(token),
            (None | Some(false), None, Some(given)) => Identity::given(&given)?,
            _ => {
                return Err(Error::invalid(
                    "set only one of the options anonymous, token and credentials",
                ));
            }
        };
        let temporary_prefix = text("temporary_prefix")?;
        let settings = Self {
            endpoint,
            user_project: text("user_project")?,
            parallel_uploads: switch("parallel_uploads")?,
            temporary_prefix: temporary_prefix
                .map_or(TEMPORARY_PREFIX.into(), |prefix| prefix.trim_start_matches('/').into()),
        };
        Ok((settings, identity))
    }
}

/// Google's clients differ on whether the scheme and the API's path are given, so both may be.
fn endpoint(origin: &str, text: &str, scheme: &str) -> Result<Url> {
    let text = text.trim_end_matches('/').trim_end_matches("/storage/v1");
    let url =
        Url::parse(&if text.contains("://") { text.into() } else { format!("{scheme}://{text}") });
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none()
    };
    url.ok().filter(is_plain).ok_or_else(|| {
        Error::invalid(format!(
            "{origin} must be a URL such as http://localhost:9023, with no password or query"
        ))
    })
}
