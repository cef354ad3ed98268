//! The command that reruns a case, and keeping secrets out of what a report says.

use std::os::unix::ffi::OsStrExt;

use plugbay::fs::Uri;

use crate::Check;
use crate::subject::PluginOption;

/// Hiding every `1` or `on` would garble a message and protect nothing.
const SHORTEST_SECRET: usize = 4;

pub(crate) struct Rerun<'a> {
    pub check: &'a Check,
    /// The options that are known to be no secret. Until the plugin has loaded, none is.
    pub public_options: Vec<String>,
}

impl Rerun<'_> {
    /// A shell command. The value of a secret option comes from a variable that is named for it.
    pub fn command(&self, case: &str) -> String {
        let Check { settings, timeout, program, .. } = self.check;
        let mut plugin = settings.plugin.as_bytes().to_vec();
        if plugin.starts_with(b"-") {
            plugin.splice(..0, *b"./");
        }
        let mut words = vec![quote(program.as_os_str().as_bytes()), "check".into()];
        words.extend(settings.is_isolated.then(|| "--isolated-plugin".into()));
        words.push(if settings.address().is_some() {
            uri_word(&plugin, "DEVICE")
        } else {
            quote(&plugin)
        });
        let mut add = |flag: &str, word: String| {
            let joint =
                if word.trim_start_matches(['\'', '"']).starts_with('-') { '=' } else { ' ' };
            words.push(format!("--{flag}{joint}{word}"));
        };
        for (path, is_isolated) in &settings.other_plugins {
            add(if *is_isolated { "isolated-plugin" } else { "plugin" }, quote(path.as_bytes()));
        }
        for option in &settings.options {
            let name = option.name();
            if self.is_secret(option) {
                let variable =
                    name.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                add("option", format!("{}=\"${{{variable}:?}}\"", quote(name.as_bytes())));
            } else {
                add(
                    "option",
                    format!("{}={}", quote(name.as_bytes()), quote(option.value.as_bytes())),
                );
            }
        }
        settings.root.iter().for_each(|root| add("root", uri_word(root, "ROOT")));
        settings.expect.iter().for_each(|folder| add("expect", quote(folder.as_bytes())));
        if *timeout != Check::DEFAULT_TIMEOUT {
            add("timeout", timeout.as_secs_f64().to_string());
        }
        if settings.seed != 0 {
            add("seed", settings.seed.to_string());
        }
        add("case", quote(case.as_bytes()));
        words.join(" ")
    }

    /// `text` without the values of secret options.
    pub fn censor(&self, text: &str) -> String {
        (self.check.settings.options.iter())
            .filter(|option| self.is_secret(option) && option.value.len() >= SHORTEST_SECRET)
            .fold(text.into(), |text, option| text.replace(&option.value, "(secret)"))
    }

    fn is_secret(&self, option: &PluginOption) -> bool {
        !self.public_options.contains(&option.name()) || Uri::from(&option.value).has_secrets()
    }
}

/// An address with a password or a query, which messages leave out too, comes from a variable.
fn uri_word(uri: &[u8], variable: &str) -> String {
    if Uri::from(uri).has_secrets() { format!("\"${{{variable}:?}}\"") } else { quote(uri) }
}

/// One shell word, on one line of valid text.
fn quote(word: &[u8]) -> String {
    let text = str::from_utf8(word).ok().filter(|text| !text.contains(char::is_control));
    match text.and_then(|text| shlex::try_quote(text).ok()) {
        Some(quoted) => quoted.into(),
        None => format!("$'{}'", word.escape_ascii()),
    }
}
