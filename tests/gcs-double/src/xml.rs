//! The XML API's multipart upload, which Google's transfer manager uses.

use serde_json::Value;

use crate::access;
use crate::message::{Answer, Reply, invalid};
use crate::routes::Call;
use crate::store::Content;

fn document(root: &str, inside: &str) -> Reply {
    let namespace = "http://s3.amazonaws.com/doc/2006-03-01/";
    Reply::text("application/xml", format!("<{root} xmlns=\"{namespace}\">{inside}</{root}>"))
}

pub fn answer(call: &Call<'_>, name: &str) -> Answer {
    let Call { service, request, bucket, .. } = *call;
    access::check(call, "storage.objects.create")?;
    let unknown = || Reply::error(404, "No such upload.");
    match (request.method.as_str(), request.query("uploadId")) {
        ("POST", None) if request.query("uploads").is_some() => {
            let mut store = service.store();
            let id = store.next_number();
            store.multiparts.insert(id.to_string(), Default::default());
            Ok(document("InitiateMultipartUploadResult", &format!("<UploadId>{id}</UploadId>")))
        }
        ("PUT", Some(id)) => {
            let number = request.number("partNumber")?.ok_or_else(|| invalid("no partNumber"))?;
            let part = Content::of(request.body.clone());
            let hash = format!("crc32c={}", part.checksum());
            service.store().multiparts.get_mut(&id).ok_or_else(unknown)?.insert(number, part);
            Ok(Reply::empty(200)
                .header("ETag", format!("\"{number}\""))
                .header("X-Goog-Hash", hash))
        }
        ("POST", Some(id)) => {
            let (mut store, mut content) = (service.store(), Content::default());
            let parts = store.multiparts.remove(&id).ok_or_else(unknown)?;
            for listed in String::from_utf8_lossy(&request.body).split("<PartNumber>").skip(1) {
                let part = listed.split('<').next().and_then(|it| parts.get(&it.parse().ok()?));
                content.append(part.ok_or_else(|| invalid("No such part."))?);
            }
            store.put(bucket, name, content, &Value::Null, None)?;
            Ok(document("CompleteMultipartUploadResult", ""))
        }
        ("DELETE", Some(id)) => {
            service.store().multiparts.remove(&id).map(|_| Reply::empty(204)).ok_or_else(unknown)
        }
        _ => Err(Reply::error(404, "Not Found")),
    }
}
