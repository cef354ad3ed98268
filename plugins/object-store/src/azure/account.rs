//! Which storage account an instance reaches, where, and as whom.

use std::collections::HashMap;
use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::azure::{AzureAccessKey, AzureCredential, MicrosoftAzureBuilder, split_sas};
use plugbay_api::{Error, Host, Result};
use plugbay_remote::Engine;

use crate::call::Link;
use crate::identity::{Connector, Identity, few_retries, unusable};
use crate::setting::{Setting, variable};

const ACCOUNT: Setting = Setting::new(
    "az.account",
    &["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"],
    "The storage account",
);
const ENDPOINT: Setting = Setting::new(
    "az.endpoint",
    &["AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_SERVICE_ENDPOINT"],
    "The account's URL, if it is not the usual one",
);
const KEY: Setting = Setting::new(
    "az.key",
    &["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY"],
    "The account's key",
)
.secret();
const SAS: Setting = Setting::new(
    "az.sas_token",
    &["AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"],
    "A shared access signature",
)
.secret();
const CONNECTION: Setting = Setting::new(
    "az.connection_string",
    &["AZURE_STORAGE_CONNECTION_STRING"],
    "The account and its credentials in one",
)
.secret();
const ANONYMOUS: Setting =
    Setting::new("az.anonymous", &["AZURE_SKIP_SIGNATURE"], "Send no credentials, and seek none");
pub const SETTINGS: &[Setting] = &[ACCOUNT, ENDPOINT, KEY, SAS, CONNECTION, ANONYMOUS];

/// What `UseDevelopmentStorage=true` stands for. Microsoft publishes this key for its emulator.
const DEVELOPMENT: &str = "AccountName=devstoreaccount1;\
    BlobEndpoint=http://127.0.0.1:10000/devstoreaccount1;AccountKey=\
    Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";
/// The variables that name an identity in Microsoft Entra, rather than the machine's.
const SIGN_INS: [&str; 4] = [
    "AZURE_STORAGE_TOKEN",
    "AZURE_FEDERATED_TOKEN_FILE",
    "AZURE_CLIENT_SECRET",
    "AZURE_USE_AZURE_CLI",
];

pub struct Account {
    pub name: String,
    /// With no trailing slash.
    pub url: String,
    pub identity: Identity<AzureCredential>,
}

/// What one source of settings says.
struct Layer {
    source: &'static str,
    account: Option<String>,
    endpoint: Option<String>,
    key: Option<String>,
    sas: Option<String>,
}

impl Layer {
    fn of(source: &'static str, get: impl Fn(&Setting) -> Result<Option<String>>) -> Result<Self> {
        let (account, endpoint) = (get(&ACCOUNT)?, get(&ENDPOINT)?);
        Ok(Self { source, account, endpoint, key: get(&KEY)?, sas: get(&SAS)? })
    }

    fn parse(source: &'static str, connection_string: &str) -> Result<Self> {
        let pairs = connection_string.split(';').filter(|it| !it.trim().is_empty()).map(|pair| {
            let (name, value) = pair.split_once('=')?;
            Some((name.trim().to_ascii_lowercase(), value.trim()))
        });
        let pairs: HashMap<_, _> = (pairs.collect::<Option<_>>())
            .ok_or_else(|| CONNECTION.invalid("write NAME=VALUE pairs, with `;` between them"))?;
        let get = |name: &str| pairs.get(name).map(|&value| value.to_owned());
        if get("usedevelopmentstorage").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            return Self::parse(source, DEVELOPMENT);
        }
        let account = get("accountname");
        let endpoint = get("blobendpoint").or_else(|| {
            let protocol = get("defaultendpointsprotocol").unwrap_or("https".into());
            let suffix = get("endpointsuffix").unwrap_or("core.windows.net".into());
            Some(format!("{protocol}://{}.blob.{suffix}", account.as_ref()?))
        });
        if endpoint.is_none() {
            return Err(CONNECTION.invalid("it has no AccountName and no BlobEndpoint"));
        }
        let (key, sas) = (get("accountkey"), get("sharedaccesssignature"));
        Ok(Self { source, account, endpoint, key, sas })
    }

    fn credential(&self, engine: &Engine) -> Result<Option<AzureCredential>> {
        let unusable = |problem| Error::invalid(format!("in {}, {problem}", self.source));
        if let Some(key) = &self.key {
            engine.hide(key);
            let key = AzureAccessKey::try_new(key)
                .map_err(|_| unusable("the account key is not base64; copy all of it"))?;
            return Ok(Some(AzureCredential::AccessKey(key)));
        }
        let Some(sas) = &self.sas else { return Ok(None) };
        // The portal offers the token alone, after a `?`, and at the end of a URL.
        let token = sas.rsplit('?').next().unwrap_or_default();
        let pairs = split_sas(token).unwrap_or_default();
        let signature = pairs.iter().find(|pair| pair.0 == "sig").ok_or_else(|| {
            unusable("the SAS token has no sig=; quote it, or a shell cuts it at the first &")
        })?;
        engine.hide(&signature.1);
        token.split('&').filter_map(|it| it.strip_prefix("sig=")).for_each(|it| engine.hide(it));
        Ok(Some(AzureCredential::SASToken(pairs)))
    }
}

impl Account {
    pub fn find(host: &Host, link: &Link) -> Result<Self> {
        let mut layers = vec![Layer::of("the options", |it| it.option(host))?];
        if let Some(text) = CONNECTION.get(host)? {
            layers.push(Layer::parse("the connection string", &text)?);
        }
        layers.push(Layer::of("the AZURE_STORAGE_ variables", |it| Ok(it.inherited()))?);
        // One account's endpoint and credentials are never used for another.
        let name = layers.iter().find_map(|it| it.account.clone());
        layers.retain(|it| it.account.is_none() || it.account == name);
        if name.as_ref().is_some_and(|it| !it.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            return Err(ACCOUNT.invalid("give the account's name, of letters and digits"));
        }

        let nameless = || {
            Error::invalid(
                "no storage account is named; set AZURE_STORAGE_ACCOUNT or \
                 AZURE_STORAGE_CONNECTION_STRING",
            )
        };
        let endpoint = layers.iter().find_map(|it| it.endpoint.clone());
        let usual = name.as_ref().map(|name| format!("https://{name}.blob.core.windows.net"));
        let url = ENDPOINT.endpoint(&endpoint.or(usual).ok_or_else(nameless)?)?;
        let url = url.as_str().trim_end_matches('/').to_owned();

        let identity = if ANONYMOUS.is_on(host)? {
            Identity::anonymous()
        } else if let Some(layer) = layers.iter().find(|it| it.key.is_some() || it.sas.is_some())
            && let Some(credential) = layer.credential(&link.engine)?
        {
            if layer.key.is_some() && name.is_none() {
                return Err(nameless());
            }
            Identity::given(layer.source, Arc::new(StaticCredentialProvider::new(credential)))
        } else {
            entra(link)?
        };
        Ok(Self { name: name.unwrap_or_default(), url, identity })
    }
}

/// A service principal, a workload identity, the Azure CLI's user, or the machine's own identity.
fn entra(link: &Link) -> Result<Identity<AzureCredential>> {
    let is_set = |name: &&str| variable(name).is_some_and(|it| !it.eq_ignore_ascii_case("false"));
    let sign_in = SIGN_INS.into_iter().find(is_set);
    // With one of these missing, object_store would quietly use the machine's identity.
    if let Some(sign_in @ ("AZURE_FEDERATED_TOKEN_FILE" | "AZURE_CLIENT_SECRET")) = sign_in
        && let Some(name) = ["AZURE_CLIENT_ID", "AZURE_TENANT_ID"].iter().find(|it| !is_set(it))
    {
        return Err(Error::invalid(format!("{sign_in} is set, so {name} must be too")));
    }
    link.engine.hide(&variable("AZURE_CLIENT_SECRET").unwrap_or_default());

    // object_store hands out its providers only from a store that it has built.
    let mut builder = MicrosoftAzureBuilder::new().with_account("unused");
    let others =
        ["AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_AUTHORITY_HOST", "IDENTITY_ENDPOINT"];
    for name in sign_in.into_iter().chain(others) {
        if let Some(value) = variable(name) {
            let key = name.to_ascii_lowercase().parse().map_err(unusable)?;
            builder = builder.with_config(key, value);
        }
    }
    let connector = match sign_in {
        Some(_) => Connector(link.client.clone()),
        None => Connector::direct(&link.engine)?,
    };
    let builder = builder.with_container_name("unused").with_retry(few_retries());
    let store = builder.with_http_connector(connector).build().map_err(unusable)?;
    let provider = Arc::clone(store.credentials());
    Ok(match sign_in {
        Some(source) => Identity::given(source, provider),
        None => Identity::ambient(provider),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_gives_the_endpoint_that_microsoft_documents() {
        for (text, endpoint) in [
            ("AccountName=a;AccountKey=a2V5==", "https://a.blob.core.windows.net"),
            (
                "DefaultEndpointsProtocol=http; accountname=a;EndpointSuffix=core.chinacloudapi.cn;",
                "http://a.blob.core.chinacloudapi.cn",
            ),
            ("BlobEndpoint=https://own.test/;SharedAccessSignature=sig=s", "https://own.test/"),
            ("UseDevelopmentStorage=true", "http://127.0.0.1:10000/devstoreaccount1"),
        ] {
            assert_eq!(Layer::parse("", text).unwrap().endpoint.unwrap(), endpoint);
        }
    }
}
