//! Fetches weights on several threads, a bounded distance ahead of whoever uses them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, Scope};
use std::{iter, mem};

use bytes::{Bytes, BytesMut};
use parking_lot::{Condvar, Mutex};

use super::requests::{self, PIECE, Request};
use super::{Extent, Report};
use crate::formats::elements;
use crate::{Cancellation, Code, Error, Result};

const THREADS: usize = 16;
/// No more is begun while this many bytes, fetched or on their way, have yet to be asked for.
const AHEAD: usize = 128 << 20;

pub(super) struct Download {
    weights: Vec<(Extent, Option<usize>)>,
    requests: Vec<Request>,
    stop: Cancellation,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    slots: Vec<Slot>,
    /// Whether each request has been begun.
    is_begun: Vec<bool>,
    /// The first request that may not have been.
    next: usize,
    /// The requests to begin first, such as those that someone is waiting for.
    urgent: VecDeque<usize>,
    /// The sum of the slots' `ahead`.
    ahead: usize,
    /// Why nothing more will arrive.
    end: Option<Error>,
}

/// How far one weight has got.
#[derive(Default)]
struct Slot {
    requests: Vec<usize>,
    /// The parts of its one buffer, made with its first request. A request borrows its part.
    pieces: Vec<BytesMut>,
    arrived: usize,
    ahead: usize,
    is_awaited: bool,
    is_dropped: bool,
}

/// A piece of a weight, and the buffer for it.
type Loan = ((usize, usize), BytesMut);

impl Download {
    /// A weight with no turn is fetched only on demand.
    pub(super) fn new(weights: Vec<(Extent, Option<usize>)>, stop: Cancellation) -> Arc<Self> {
        let requests = requests::plan(&weights);
        let mut slots: Vec<Slot> = weights.iter().map(|_| Slot::default()).collect();
        for (index, request) in requests.iter().enumerate() {
            request.pieces.iter().for_each(|&(weight, _)| slots[weight].requests.push(index));
        }
        let state = State { slots, is_begun: vec![false; requests.len()], ..State::default() };
        let own = weights.first().map(|(extent, _)| extent.file.cancellation().clone());
        let stop = Cancellation::any(own.into_iter().chain([stop]));
        let (state, changed) = (state.into(), Condvar::new());
        Arc::new(Self { weights, requests, stop, state, changed })
    }

    pub(super) fn ticket(self: &Arc<Self>, weight: usize) -> Ticket {
        Ticket(Arc::clone(self), weight)
    }

    /// Runs until the result is dropped.
    pub(super) fn start<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        report: &'scope Report,
    ) -> Result<Running<'scope>> {
        let running = Running(self);
        let planned = self.weights.iter().filter(|(_, turn)| turn.is_some());
        let total: u64 = planned.map(|(extent, _)| extent.size as u64).sum();
        let arrived = Arc::new(Mutex::new(0));
        for _ in 0..THREADS.min(self.requests.len()) {
            let arrived = Arc::clone(&arrived);
            let count = move |bytes| {
                let mut arrived = arrived.lock();
                *arrived += bytes;
                report(*arrived, total.max(*arrived));
            };
            thread::Builder::new().spawn_scoped(scope, move || {
                // However one thread ends, nobody must be left waiting for it.
                let _running = Running(self);
                self.work(count).unwrap_or_else(|error| self.end(error));
            })?;
        }
        Ok(running)
    }

    fn work(&self, count: impl Fn(u64)) -> Result<()> {
        loop {
            let mut loans = self.begin()?;
            let Some(&((first, _), _)) = loans.first() else { continue };
            let offset = |(weight, piece): (usize, usize)| {
                self.weights[weight].0.offset + (piece * PIECE) as u64
            };
            let mut ranges: Vec<_> =
                loans.iter_mut().map(|(piece, buffer)| (offset(*piece), &mut buffer[..])).collect();
            self.weights[first].0.file.fill(&self.stop, &mut ranges)?;
            count(loans.iter().map(|(_, buffer)| buffer.len() as u64).sum());
            let mut state = self.state.lock();
            for ((weight, piece), buffer) in loans {
                let slot = &mut state.slots[weight];
                if !slot.is_dropped {
                    slot.arrived += buffer.len();
                    slot.pieces[piece] = buffer;
                }
            }
            self.changed.notify_all();
        }
    }

    /// Waits for a request that may be made, and gives those of its pieces that are still wanted.
    fn begin(&self) -> Result<Vec<Loan>> {
        let mut guard = self.state.lock();
        let request = loop {
            let state = &mut *guard;
            state.end.clone().map_or(Ok(()), Err)?;
            let is_due = self.requests.get(state.next).is_some_and(|next| next.turn.is_some());
            if state.urgent.is_empty() && is_due && state.ahead < AHEAD {
                state.urgent.push_back(state.next);
                state.next += 1;
            }
            match state.urgent.pop_front() {
                Some(index) if mem::replace(&mut state.is_begun[index], true) => {}
                Some(index) => break &self.requests[index],
                None => self.changed.wait(&mut guard),
            }
        };
        let (State { slots, ahead, .. }, mut loans) = (&mut *guard, Vec::new());
        for &(weight, piece) in &request.pieces {
            let slot = &mut slots[weight];
            if slot.is_dropped {
                continue;
            }
            if slot.pieces.is_empty() {
                let mut whole =
                    BytesMut::from(Bytes::from(elements::zeroed(self.weights[weight].0.size)?));
                let split = || (!whole.is_empty()).then(|| whole.split_to(PIECE.min(whole.len())));
                slot.pieces = iter::from_fn(split).collect();
            }
            let buffer = mem::take(&mut slot.pieces[piece]);
            if !slot.is_awaited {
                slot.ahead += buffer.len();
                *ahead += buffer.len();
            }
            loans.push(((weight, piece), buffer));
        }
        Ok(loans)
    }

    fn end(&self, why: Error) {
        self.state.lock().end.get_or_insert(why);
        self.stop.cancel();
        self.changed.notify_all();
    }
}

/// Ends the download when it is dropped.
pub(super) struct Running<'a>(&'a Download);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.end(Error::new(Code::Cancelled, "the download was stopped"));
    }
}

/// The right to one weight. Dropping it says that the weight is not needed.
pub(super) struct Ticket(Arc<Download>, usize);

impl Ticket {
    /// Moves the weight to the front of the queue, and waits for it.
    pub(super) fn redeem(self) -> Result<Bytes> {
        let Self(download, weight) = &self;
        let mut guard = download.state.lock();
        let State { slots, urgent, ahead, .. } = &mut *guard;
        slots[*weight].is_awaited = true;
        urgent.extend(&slots[*weight].requests);
        *ahead -= mem::take(&mut slots[*weight].ahead);
        download.changed.notify_all();
        while guard.slots[*weight].arrived < download.weights[*weight].0.size {
            guard.end.clone().map_or(Ok(()), Err)?;
            download.changed.wait(&mut guard);
        }
        // The pieces adjoin in one buffer, so nothing is copied.
        let mut whole = BytesMut::new();
        guard.slots[*weight].pieces.drain(..).for_each(|piece| whole.unsplit(piece));
        Ok(whole.freeze())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        let slot =
            mem::replace(&mut state.slots[self.1], Slot { is_dropped: true, ..Slot::default() });
        state.ahead -= slot.ahead;
        self.0.changed.notify_all();
    }
}
