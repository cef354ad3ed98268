//! Who requests are made as: finding the user's credentials, and handing them to Google's library.

use std::path::{Path, PathBuf};
use std::{env, fs};

use google_cloud_auth::credentials::{
    Credentials, external_account, external_account_authorized_user, impersonated, mds,
    service_account, user_account,
};
use plugbay_api::{Code, Error, Result};
use serde_json::Value;

use crate::settings::variable;

const SECRET_FIELDS: [&str; 4] =
    ["private_key", "private_key_id", "client_secret", "refresh_token"];
pub const HOW_TO_SIGN_IN: &str =
    "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS";

pub enum Identity {
    /// Nobody, for this reason.
    Anonymous(&'static str),
    Token(String),
    /// The content of a credentials file, and words that say which file.
    File {
        json: Value,
        origin: String,
    },
    /// The machine's service account, if it has a metadata server.
    Machine,
}

fn unusable(origin: &str, why: impl std::fmt::Display) -> Error {
    Error::new(Code::Unauthenticated, format!("cannot use {origin}: {why}"))
}

impl Identity {
    /// The first there is of the variable's file, gcloud's file and the metadata server.
    pub fn application_default() -> Result<Self> {
        const VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
        if let Some(given) = variable(VARIABLE) {
            return Self::file_or_json(&given, VARIABLE);
        }
        let folder = variable("CLOUDSDK_CONFIG").map(PathBuf::from);
        let folder = folder.or_else(|| Some(env::home_dir()?.join(".config/gcloud")));
        match folder.map(|folder| folder.join("application_default_credentials.json")) {
            Some(path) if path.exists() => Self::file(&path, path.display().to_string()),
            _ => Ok(Self::Machine),
        }
    }

    pub fn given(option: &str) -> Result<Self> {
        Self::file_or_json(option, "option credentials")
    }

    fn file_or_json(given: &str, setting: &str) -> Result<Self> {
        if given.starts_with('{') {
            return Self::json(given.as_bytes(), format!("the JSON in {setting}"));
        }
        // A key that was pasted in some other form must not be shown as if it were a path.
        let is_path = given.len() < 300 && !given.contains(['{', '\n']);
        let origin = format!("{} (from {setting})", if is_path { given } else { "the file" });
        let home = given.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
        Self::file(&home.unwrap_or_else(|| given.into()), origin)
    }

    fn file(path: &Path, origin: String) -> Result<Self> {
        Self::json(&fs::read(path).map_err(|error| unusable(&origin, error))?, origin)
    }

    fn json(bytes: &[u8], origin: String) -> Result<Self> {
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)) {
            Ok(json) => Ok(Self::File { json, origin }),
            Err(error) => Err(unusable(&origin, format_args!("it is not JSON in UTF-8: {error}"))),
        }
    }

    /// Gives `hide` each secret that the identity holds.
    pub fn secrets(&self, hide: &dyn Fn(&str)) {
        fn walk(json: &Value, hide: &dyn Fn(&str)) {
            for (field, value) in json.as_object().into_iter().flatten() {
                match value.as_str() {
                    Some(secret) if SECRET_FIELDS.contains(&field.as_str()) => hide(secret),
                    _ => walk(value, hide),
                }
            }
        }
        match self {
            Self::Token(token) => hide(token),
            Self::File { json, .. } => walk(json, hide),
            Self::Anonymous(_) | Self::Machine => {}
        }
    }

    /// Words for messages.
    pub fn origin(&self) -> &str {
        match self {
            Self::Anonymous(why) => why,
            Self::Token(_) => "option token",
            Self::File { origin, .. } => origin,
            Self::Machine => "the metadata server",
        }
    }

    /// A new supply of tokens for a file or the machine. It starts fetching the first at once.
    pub fn tokens(&self) -> Result<Credentials> {
        let Self::File { json, origin } = self else {
            return mds::Builder::default().build().map_err(|error| unusable(self.origin(), error));
        };
        let mut file = json.clone();
        // A key that has passed through a shell or a secret store often has its line breaks escaped twice.
        if let Some(key) = json["private_key"].as_str() {
            file["private_key"] = key.replace("\\n", "\n").into();
        }
        let built = match json["type"].as_str() {
            Some("service_account") => service_account::Builder::new(file).build(),
            Some("authorized_user") => user_account::Builder::new(file).build(),
            Some("external_account") => external_account::Builder::new(file).build(),
            Some("external_account_authorized_user") => {
                external_account_authorized_user::Builder::new(file).build()
            }
            Some("impersonated_service_account") => impersonated::Builder::new(file).build(),
            _ => {
                let why =
                    "its \"type\" is not that of a service account, a user or an external account";
                return Err(unusable(origin, why));
            }
        };
        built.map_err(|error| unusable(origin, error))
    }
}
