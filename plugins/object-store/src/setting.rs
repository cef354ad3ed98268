//! Settings that come from an option or, failing that, from the environment.

use std::env;

use plugbay_api::{Error, Host, Registrar, Result};
use plugbay_remote::Switch;
use reqwest::Url;

pub struct Setting {
    pub key: &'static str,
    /// The first that is set counts.
    variables: &'static [&'static str],
    description: &'static str,
    is_secret: bool,
}

impl Setting {
    pub const fn new(
        key: &'static str,
        variables: &'static [&'static str],
        description: &'static str,
    ) -> Self {
        Self { key, variables, description, is_secret: false }
    }

    pub const fn secret(self) -> Self {
        Self { is_secret: true, ..self }
    }

    pub fn declare(&self, registrar: &mut Registrar) -> Result<()> {
        let description = match self.variables.first() {
            Some(variable) => format!("{} (default ${variable})", self.description),
            None => self.description.into(),
        };
        match self.is_secret {
            true => registrar.secret_option(self.key, &description),
            false => registrar.option(self.key, &description),
        }
    }

    pub fn option(&self, host: &Host) -> Result<Option<String>> {
        Ok(host.option::<String>(self.key)?.as_deref().and_then(tidy))
    }

    pub fn inherited(&self) -> Option<String> {
        self.variables.iter().copied().find_map(variable)
    }

    pub fn get(&self, host: &Host) -> Result<Option<String>> {
        Ok(self.option(host)?.or_else(|| self.inherited()))
    }

    pub fn is_on(&self, host: &Host) -> Result<bool> {
        let switch = self.get(host)?.map(|text| text.parse::<Switch>()).transpose();
        Ok(switch.map_err(|problem| self.invalid(problem))? == Some(Switch(true)))
    }

    /// An error about the setting. It leaves out the value, which may be a secret.
    pub fn invalid(&self, problem: &str) -> Error {
        let variable = self.variables.first().map(|it| format!(" or {it}")).unwrap_or_default();
        Error::invalid(format!("option {}{variable} has a bad value: {problem}", self.key))
    }

    /// `text` as the address of a service.
    pub fn endpoint(&self, text: &str) -> Result<Url> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| self.invalid("write a URL, with its http:// or https://"))?;
        let is_plain = url.username().is_empty() && url.password().is_none();
        if !is_plain || url.query().is_some() || url.fragment().is_some() {
            return Err(self.invalid("leave out the user and the query; credentials go apart"));
        }
        Ok(url)
    }
}

/// An environment variable, unless it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    tidy(&env::var_os(name)?.to_string_lossy())
}

/// `text` without the line end and the quotes that an environment file can leave on it.
fn tidy(text: &str) -> Option<String> {
    let text = text.trim();
    let unquoted = ['"', '\''].iter().find_map(|&it| text.strip_prefix(it)?.strip_suffix(it));
    Some(unquoted.unwrap_or(text)).filter(|text| !text.is_empty()).map(String::from)
}
