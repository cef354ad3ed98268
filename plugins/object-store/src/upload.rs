//! Writing an object: in one request if it is small, and otherwise in parallel parts.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use plugbay_api::fs::{WriteMode, WriteRequest, Writer};
use plugbay_api::{Code, Context, Error, Host, Level, Result};
use plugbay_remote::Task;
use ring::rand::{SystemRandom, generate};
use tokio::time::timeout;

use crate::call::{Name, header};
use crate::service::Service;
use crate::{objects, xml};

const SMALLEST_PART: u64 = 8 << 20;
/// Azure's limit. S3's is a little higher.
const LARGEST_PART: u64 = 4000 << 20;
/// Fewer than the 10,000 that S3 allows, since the size is only a hint.
const PLANNED_PARTS: u64 = 9000;
/// The most bytes that one writer has in flight, unless one part is larger.
const IN_FLIGHT: usize = 64 << 20;
/// An abort follows a failure or a cancellation, when nobody wants to wait for retries.
const ABORT_DEADLINE: Duration = Duration::from_secs(5);

pub struct Upload<S: Service> {
    service: Arc<S>,
    host: Host,
    name: Name,
    is_exclusive: bool,
    size_hint: u64,
    /// Random, and stored with the object: it tells whose write it was when a reply is lost.
    stamp: String,
    /// The part that is filling.
    buffer: Vec<u8>,
    /// How many bytes came before it.
    offset: u64,
    /// How many parts came before it.
    parts: usize,
    /// The id of an upload in parts that has begun and not ended.
    id: Option<String>,
    sending: VecDeque<Task<String>>,
    /// The lines of the parts that have arrived, in order.
    sent: String,
}

impl<S: Service> Upload<S> {
    pub fn new(service: &Arc<S>, host: &Host, name: Name, request: WriteRequest) -> Result<Self> {
        // A generator with state would give a forked child its parent's numbers.
        let random = generate::<[u8; 16]>(&SystemRandom::new())
            .map_err(|_| Error::new(Code::Internal, "the system gives no random numbers"))?;
        Ok(Self {
            service: Arc::clone(service),
            host: host.clone(),
            name,
            is_exclusive: request.mode == WriteMode::CreateNew,
            size_hint: request.size_hint.unwrap_or(0),
            stamp: format!("{:032x}", u128::from_le_bytes(random.expose())),
            buffer: Vec::new(),
            offset: 0,
            parts: 0,
            id: None,
            sending: VecDeque::new(),
            sent: String::new(),
        })
    }

    /// Starts sending the buffer as the next part, once there is room. Gives the upload's id.
    async fn send_part(&mut self) -> Result<String> {
        let id = match &self.id {
            Some(id) => id.clone(),
            None => self.id.insert(self.service.begin(&self.name, &self.stamp).await?).clone(),
        };
        let (length, engine) = (self.buffer.len(), self.service.engine().clone());
        self.collect((IN_FLIGHT / length.max(1)).clamp(1, engine.connections()) - 1).await?;
        let memory = engine.reserve(length).await;
        self.offset += length as u64;
        self.parts += 1;
        let (service, name, upload) = (Arc::clone(&self.service), self.name.clone(), id.clone());
        let (number, bytes) = (self.parts, mem::take(&mut self.buffer).into());
        self.sending.push_back(engine.spawn(async move {
            let _memory = memory;
            service.put_part(&name, &upload, number, bytes).await
        }));
        Ok(id)
    }

    /// Takes the parts that have arrived, and waits until at most `most` have not.
    async fn collect(&mut self, most: usize) -> Result<()> {
        loop {
            let is_full = self.sending.len() > most;
            match self.sending.pop_front_if(|part| is_full || part.is_finished()) {
                Some(part) => self.sent.push_str(&part.await?),
                None => return Ok(()),
            }
        }
    }

    async fn finish(&mut self) -> Result<()> {
        let (mut call, root) = if self.id.is_some() {
            let id = self.send_part().await?;
            self.collect(0).await?;
            S::join(&self.name, &id, &self.sent)
        } else {
            let call = objects::put::<S>(&self.name, mem::take(&mut self.buffer).into());
            (if self.is_exclusive { call.header(S::STAMP, &self.stamp) } else { call }, None)
        };
        if self.is_exclusive {
            call = call.header("if-none-match", "*");
        }
        let outcome = self.service.exchange(&call).await.and_then(|(_, body)| match root {
            Some(root) => xml::parse(&body, root).map(drop),
            None => Ok(()),
        });
        // A retry of a request that worked finds the name taken, or the upload gone.
        if outcome.is_err() && !(self.is_stamped() && self.has_landed().await) {
            return outcome;
        }
        self.id = None;
        Ok(())
    }

    fn is_stamped(&self) -> bool {
        self.is_exclusive || self.id.is_some()
    }

    async fn has_landed(&self) -> bool {
        let headers = objects::headers(&*self.service, &self.name).await;
        matches!(headers, Ok(Some(headers)) if header(&headers, S::STAMP) == self.stamp)
    }
}

/// The size of the part after `parts` others. Parts are equal within the hint, as some stores
/// require. Past it they double every 1,000, so that 10,000 hold S3's 5 TiB.
fn part_size(size_hint: u64, offset: u64, parts: usize) -> usize {
    let planned = size_hint.div_ceil(PLANNED_PARTS);
    let grown = if offset < size_hint { 0 } else { SMALLEST_PART << (parts / 1000).min(10) };
    planned.max(grown).clamp(SMALLEST_PART, LARGEST_PART) as usize
}

impl<S: Service> Writer for Upload<S> {
    fn write(&mut self, context: Context<'_>, data: &[u8]) -> Result<usize> {
        let size = |it: &Self| part_size(it.size_hint, it.offset, it.parts);
        // A full part waits for the next byte, so that the last part is never empty.
        if self.buffer.len() == size(self) && !data.is_empty() {
            self.service.engine().clone().block(context, self.send_part())?;
        }
        if self.buffer.is_empty() {
            let expected = if self.parts > 0 { u64::MAX } else { self.size_hint };
            let capacity = expected.min(size(self) as u64) as usize;
            self.buffer.try_reserve_exact(capacity).map_err(std::io::Error::from)?;
        }
        let count = data.len().min(size(self) - self.buffer.len());
        self.buffer.extend_from_slice(&data[..count]);
        Ok(count)
    }

    fn commit(mut self: Box<Self>, context: Context<'_>) -> Result<()> {
        self.service.engine().clone().block(context, self.finish())
    }
}

impl<S: Service> Drop for Upload<S> {
    fn drop(&mut self) {
        self.sending.clear();
        let Some(id) = &self.id else { return };
        let aborted = self.service.engine().block(Context::default(), async {
            let silent = |_| Error::new(Code::DeadlineExceeded, "the server did not answer");
            timeout(ABORT_DEADLINE, self.service.abort(&self.name, id)).await.map_err(silent)?
        });
        if let Err(error) = aborted {
            let Name { bucket, key } = &self.name;
            let message = format!("the parts of {key:?} stay in {bucket} until they are aborted");
            self.host.log(Level::Warning, &format!("{message}: {error}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_thousand_parts_hold_five_tebibytes_whatever_the_hint() {
        for hint in [0, 1, 20 << 30, 5 << 40, u64::MAX] {
            let total = (0..10_000).fold(0, |at, parts| at + part_size(hint, at, parts) as u64);
            assert!(total >= 5 << 40, "{total} bytes with a hint of {hint}");
        }
    }
}
