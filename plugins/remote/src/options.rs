//! The options that every network plugin has.

use std::str::FromStr;
use std::time::Duration;

use plugbay_api::{Error, Host, Registrar, Result};

/// An option that is on or off, in any of the usual spellings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(Self(true)),
            "false" | "no" | "off" | "0" => Ok(Self(false)),
            _ => Err("give true or false"),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub retries: usize,
    pub retry_delay: Duration,
    pub timeout: Duration,
    pub connections: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            retries: 8,
            retry_delay: Duration::from_millis(50),
            timeout: Duration::from_secs(30),
            connections: 32,
        }
    }
}

impl Options {
    pub fn declare(registrar: &mut Registrar) -> Result<()> {
        let Self { retries, retry_delay, timeout, connections } = Self::default();
        let (retry_delay, timeout) = (retry_delay.as_secs_f64(), timeout.as_secs());
        [
            ("retries", format!("How often a failed request is tried again (default {retries})")),
            ("retry_delay", format!("Seconds before the first retry (default {retry_delay})")),
            ("timeout", format!("Seconds that a request may make no progress (default {timeout})")),
            ("connections", format!("Most ranges or parts in flight (default {connections})")),
        ]
        .iter()
        .try_for_each(|(key, description)| registrar.option(key, description))
    }

    pub fn read(host: &Host) -> Result<Self> {
        let default = Self::default();
        let seconds = |key| match host.option::<f64>(key)? {
            Some(seconds) if !(seconds > 0.0 && seconds <= 86_400.0) => Err(Error::invalid(
                format!("option {key} must be over 0 and at most 86400 seconds"),
            )),
            seconds => Ok(seconds.map(Duration::from_secs_f64)),
        };
        let connections = host.option("connections")?.unwrap_or(default.connections);
        if !(1..=1024).contains(&connections) {
            return Err(Error::invalid("option connections must be from 1 to 1024"));
        }
        Ok(Self {
            retries: host.option("retries")?.unwrap_or(default.retries),
            retry_delay: seconds("retry_delay")?.unwrap_or(default.retry_delay),
            timeout: seconds("timeout")?.unwrap_or(default.timeout),
            connections,
        })
    }
}
