//! Credentials that a program prints, in the JSON of AWS's `credential_process`.

use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde_json::Value;
use tokio::process::Command;
use tokio::sync::Mutex;

use crate::objects::time;

/// Credentials are renewed this long before they expire, or halfway there if that is later.
const MARGIN: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct Process {
    program: &'static str,
    arguments: Vec<String>,
    latest: Mutex<Option<Printed>>,
}

#[derive(Debug)]
struct Printed {
    credential: Arc<AwsCredential>,
    renewal: Option<SystemTime>,
}

impl Process {
    pub fn new(program: &'static str, arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(|&it| it.into()).collect();
        Self { program, arguments, latest: Mutex::default() }
    }

    /// No error repeats the program's output or its arguments, which may be secrets.
    async fn run(&self) -> Result<Printed, String> {
        let mut command = Command::new(self.program);
        command.args(&self.arguments).stdin(Stdio::null()).kill_on_drop(true);
        let output = command.output().await;
        let output = output.map_err(|error| format!("cannot run {}: {error}", self.program))?;
        if !output.status.success() {
            return Err(format!("it ended with {}; run it yourself to see why", output.status));
        }
        let printed: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let field = |name: &str| printed[name].as_str().map(String::from);
        let (key_id, secret_key) = (field("AccessKeyId").zip(field("SecretAccessKey")))
            .ok_or("it did not print JSON with an AccessKeyId and a SecretAccessKey")?;
        let renewal = match field("Expiration") {
            Some(text) => {
                let end = time(&text).ok_or("its Expiration is not an RFC 3339 time")?;
                let life = end.duration_since(SystemTime::now()).unwrap_or_default();
                Some(end - MARGIN.min(life / 2))
            }
            None => None,
        };
        let credential = AwsCredential { key_id, secret_key, token: field("SessionToken") };
        Ok(Printed { credential: Arc::new(credential), renewal })
    }
}

#[async_trait]
impl CredentialProvider for Process {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut latest = self.latest.lock().await;
        let printed = match latest.take() {
            Some(it) if it.renewal.is_none_or(|time| SystemTime::now() < time) => it,
            _ => self.run().await.map_err(|cause| object_store::Error::Generic {
                store: "S3",
                source: cause.into(),
            })?,
        };
        Ok(Arc::clone(&latest.insert(printed).credential))
    }
}
