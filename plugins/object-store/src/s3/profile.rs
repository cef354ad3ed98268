//! A profile from the AWS command line's `config` and `credentials` files.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{env, fs};

use plugbay_api::{Error, Result};

use crate::setting::variable;

/// Keys and values. A key that is indented under `s3 =` is `s3.KEY`.
type Section = HashMap<String, String>;

pub struct Profile {
    pub name: String,
    values: Section,
    /// The `services` section that the profile names.
    services: Section,
}

impl Profile {
    /// A profile that is asked for by name must exist.
    pub fn load(wanted: Option<String>) -> Result<Self> {
        let (config_path, mut config) = read("AWS_CONFIG_FILE", "config")?;
        let (keys_path, mut keys) = read("AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
        let name = wanted.unwrap_or_else(|| "default".into());
        let sections = [
            config.remove(&name).filter(|_| name == "default"),
            config.remove(&format!("profile {name}")),
            keys.remove(&name),
        ];
        if name != "default" && sections.iter().all(Option::is_none) {
            let (config, keys) = (config_path.display(), keys_path.display());
            return Err(Error::invalid(format!(
                "there is no [profile {name}] in {config}, and no [{name}] in {keys}"
            )));
        }
        let values: Section = sections.into_iter().flatten().flatten().collect();
        let services =
            values.get("services").and_then(|it| config.remove(&format!("services {it}")));
        Ok(Self { name, values, services: services.unwrap_or_default() })
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.values.get(key).cloned()
    }

    pub fn endpoint(&self) -> Option<String> {
        self.services.get("s3.endpoint_url").cloned().or_else(|| self.get("endpoint_url"))
    }
}

fn read(path_variable: &str, file: &str) -> Result<(PathBuf, HashMap<String, Section>)> {
    let given = variable(path_variable).unwrap_or_else(|| format!("~/.aws/{file}"));
    let path = match (given.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => given.into(),
    };
    let bytes = match fs::read(&path) {
        // A service often runs with a HOME that is not its own. The AWS clients skip these too.
        Err(_) if !path.is_file() => Vec::new(),
        bytes => bytes.map_err(|error| Error::from(error).context(path.display()))?,
    };
    let sections = parse(&String::from_utf8_lossy(&bytes));
    Ok((path.clone(), sections.map_err(|error| error.context(path.display()))?))
}

fn parse(text: &str) -> Result<HashMap<String, Section>> {
    let mut sections = HashMap::<String, Section>::new();
    // The parent is the last key with no value, and how far it is indented.
    let (mut section, mut parent) = (None, None::<(String, usize)>);
    for (index, whole) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let (line, indent) = (whole.trim(), whole.len() - whole.trim_start().len());
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some((title, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let words: Vec<_> = title.split_whitespace().collect();
            let title = words.join(" ").replace(['"', '\''], "");
            (section, parent) = (Some(sections.entry(title).or_default()), None);
            continue;
        }
        let (Some(section), Some((key, value))) = (&mut section, line.split_once(['=', ':']))
        else {
            let number = index + 1;
            return Err(Error::invalid(format!(
                "line {number} is not `KEY = VALUE` under a `[SECTION]`; the file must be UTF-8"
            )));
        };
        let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
        parent = parent.filter(|(_, outer)| indent > *outer);
        match &parent {
            None if value.is_empty() => parent = Some((key, indent)),
            None => _ = section.insert(key, value.into()),
            Some((outer, _)) => _ = section.insert(format!("{outer}.{key}"), value.into()),
        }
    }
    Ok(sections)
}
