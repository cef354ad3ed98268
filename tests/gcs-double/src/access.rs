//! Access tokens that expire: the endpoints that issue them, and the checks that need them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::json;

use crate::Service;
use crate::behaviour::Behaviour;
use crate::message::{Answer, Reply, Request, invalid};
use crate::routes::Call;

/// When each token expires.
pub type Tokens = HashMap<String, Instant>;

fn is_signed_in(service: &Service, request: &Request) -> Answer<bool> {
    let Some(bearer) = request.header("authorization") else { return Ok(false) };
    let token = bearer.strip_prefix("Bearer ").unwrap_or_default();
    // A service account signs its own. A test that has the key can check it from the log.
    let is_jwt = token.starts_with("ey") && token.split('.').count() == 3;
    let expiry = service.tokens.lock().unwrap().get(token).copied();
    match is_jwt || expiry.is_some_and(|expiry| expiry > Instant::now()) {
        true => Ok(true),
        false => Err(Reply::error(401, "Invalid Credentials")),
    }
}

pub fn check(call: &Call<'_>, permission: &str) -> Answer<()> {
    let Call { service, behaviour, request, bucket } = *call;
    if behaviour.private && !is_signed_in(service, request)? {
        return Err(Reply::error(
            401,
            format!("Anonymous caller does not have {permission} access."),
        ));
    }
    if behaviour.denied.iter().any(|denied| denied == permission) {
        return Err(Reply::error(403, format!("The caller does not have {permission} access.")));
    }
    let is_billed =
        request.query("userProject").is_some() || request.header("x-goog-user-project").is_some();
    if service.store().bucket(bucket)?.resource["billing"]["requesterPays"] == true && !is_billed {
        return Err(invalid("Bucket is a requester pays bucket but no user project provided."));
    }
    Ok(())
}

/// The metadata server, IAM's `generateAccessToken`, and `/token` for OAuth and token exchange.
pub fn issue(service: &Service, behaviour: &Behaviour, request: &Request) -> Answer {
    let (path, body) = (request.segments().join("/"), String::from_utf8_lossy(&request.body));
    let is_allowed = match path.as_str() {
        "computeMetadata/v1/instance/service-accounts/default/token" => {
            request.header("metadata-flavor") == Some("Google")
        }
        "token" => behaviour.secrets.iter().any(|secret| body.contains(secret)),
        _ => path.ends_with(":generateAccessToken") && is_signed_in(service, request)?,
    };
    if !is_allowed {
        // It quotes the request, as a careless server might.
        let refusal = json!({"error": "invalid_grant", "error_description": body});
        return Err(Reply { status: 400, ..Reply::json(&refusal) });
    }
    let lifetime = Duration::from_secs(behaviour.token_lifetime.unwrap_or(3600));
    let token = format!("double-token-{}", service.store().next_number());
    service.tokens.lock().unwrap().insert(token.clone(), Instant::now() + lifetime);
    Ok(Reply::json(&match path.starts_with("v1") {
        true => {
            json!({"accessToken": token, "expireTime": (Timestamp::now() + lifetime).to_string()})
        }
        false => json!({
            "access_token": token,
            "token_type": "Bearer",
            "expires_in": lifetime.as_secs(),
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
        }),
    }))
}
