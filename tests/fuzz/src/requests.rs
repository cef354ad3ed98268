//! The target for a server: its decoder, and all that a session does with what is decoded.
//!
//! The input is a session's requests, each after its length. Every call must get one reply, and no
//! reply may show what the session before it wrote.

use std::sync::{LazyLock, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use plugbay::Code;
use plugbay::serve::protocol::{Body, Buffer, Reply, Request, Span, Tensor};
use plugbay::serve::{Calls, Server, Shares};
use prost::Message;

use crate::mutation;
use crate::sandbox::RUNTIME;

const MEMORY: u64 = 1 << 20;
const SECRET: &[u8] = b"\x9dnot yours\xf1\x03\x88\xc4\x7f\x11";
/// A model's loop may rightly go on for ever.
const PATIENCE: Duration = Duration::from_millis(500);
/// A view of so many elements is valid if they repeat, and work on it is rightly slow.
const SLOW: std::ops::Range<f64> = 1e5..1e19;

static SERVER: LazyLock<Server> = LazyLock::new(|| {
    let shares = Shares::new(RUNTIME.files(), &[("share".into(), "store://b/".into())]);
    RUNTIME.server(shares.unwrap(), (MEMORY, MEMORY))
});

fn decode(input: &[u8]) -> Option<Vec<Request>> {
    let (mut rest, mut requests) = (Bytes::copy_from_slice(input), Vec::new());
    while !rest.is_empty() {
        let length =
            prost::decode_length_delimiter(&mut rest).ok().filter(|&it| it <= rest.len())?;
        requests.push(Request::from_untrusted(rest.split_to(length)).ok()?);
    }
    Some(requests)
}

fn tensors(request: &mut Request) -> Vec<&mut Tensor> {
    match &mut request.body {
        Some(Body::RunOp(op) | Body::Supports(op) | Body::Infer(op)) => {
            op.inputs.iter_mut().chain(&mut op.outputs).collect()
        }
        Some(Body::Run(run)) => run.inputs.iter_mut().chain(&mut run.outputs).collect(),
        Some(Body::Weight(weight)) => weight.tensor.iter_mut().collect(),
        _ => Vec::new(),
    }
}

/// The replies, and whether the session lasted as long as its requests.
fn serve(requests: Vec<Request>) -> (Vec<Reply>, bool) {
    let (calls, replies, (done, waiting)) =
        (&Calls::default(), Mutex::new(Vec::new()), mpsc::channel::<()>());
    let is_whole = thread::scope(|scope| {
        let is_late =
            move || waiting.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout);
        let watch = scope.spawn(move || is_late().then(|| calls.end()));
        let requests = requests.into_iter().inspect(|request| calls.admit(request));
        let outcome = SERVER.serve(calls, requests, &|reply| replies.lock().unwrap().push(reply));
        drop(done);
        watch.join().unwrap().is_none() && outcome.is_ok()
    });
    (replies.into_inner().unwrap(), is_whole)
}

/// Leaves the secret in freed memory, in the sizes that these requests ask for.
fn leave_secrets(requests: &[Request]) {
    let sizes = requests.iter().flat_map(|request| &request.allocate).map(|buffer| buffer.size);
    let write = |(size, id): (u64, u64)| Request {
        allocate: vec![Buffer { id, size }],
        data: SECRET.iter().copied().cycle().take(size as usize).collect(),
        ..Body::Write(Span { buffer: id, ..Span::default() }).into()
    };
    let writes = sizes.filter(|&size| size <= 1 << 14).take(8).zip(1..).map(write);
    assert!(serve([Body::OpenDevice("cpu".into()).into()].into_iter().chain(writes).collect()).1);
}

pub fn check(input: &[u8]) -> bool {
    let has_secret = |bytes: &[u8], part| bytes.windows(part).any(|it| it == &SECRET[..part]);
    let Some(mut requests) = decode(input) else { return false };
    let count = |tensor: &mut Tensor| tensor.shape.iter().map(|&size| size as f64).product();
    if requests.iter_mut().flat_map(tensors).any(|tensor| SLOW.contains(&count(tensor))) {
        return false;
    }
    leave_secrets(&requests);
    let calls = requests.iter().filter(|request| request.call != 0 && request.more == 0);
    let mut awaited: Vec<_> = calls.map(|request| request.call).collect();
    let (mut replies, is_whole) = serve(requests);
    replies.retain(|reply| reply.progress.is_none());
    for reply in &replies {
        let position = awaited.iter().position(|&call| call == reply.call);
        awaited.swap_remove(position.expect("a reply answers a call"));
        let code = reply.error.as_ref().map(|error| Code::from(error.code));
        assert_ne!(code, Some(Code::Internal), "{:?}", reply.error);
        assert!(
            !has_secret(&reply.data, 8) || has_secret(input, 2),
            "a session saw another's bytes"
        );
    }
    assert!(!is_whole || awaited.is_empty(), "calls {awaited:?} got no reply");
    is_whole && replies.iter().all(|reply| reply.error.is_none())
}

fn number(old: i64, random: &mut Rng) -> i64 {
    let edges = [0, 1, -1, 2, 8, 1 << 31, 1 << 32, 1 << 61, i64::MAX, i64::MIN];
    match random.u8(..4) {
        0 => edges[random.usize(..edges.len())],
        1 => old.wrapping_mul(random.i64(-2..=2)),
        2 => random.i64(0..8),
        _ => old.wrapping_add(random.i64(-8..=8)),
    }
}

fn change(value: &mut u64, random: &mut Rng) {
    *value = number(*value as i64, random) as u64;
}

fn change_list(list: &mut Vec<i64>, random: &mut Rng) {
    match (random.u8(..6), list.len()) {
        (0, _) | (_, 0) => list.push(number(1, random)),
        (1, _) => drop(list.pop()),
        (_, length) => {
            let value = &mut list[random.usize(..length)];
            *value = number(*value, random);
        }
    }
}

fn change_tensor(tensor: &mut Tensor, random: &mut Rng) {
    match random.u8(..8) {
        0 => tensor.dtype = random.u32(..7) << 8 | 4 << random.u32(..5),
        1 => change(&mut tensor.buffer, random),
        2 => change(&mut tensor.offset, random),
        3 => tensor.in_data ^= true,
        4 => tensor.strides = tensor.shape.iter().map(|_| random.i64(-2..4)).collect(),
        5 => change_list(&mut tensor.strides, random),
        _ => change_list(&mut tensor.shape, random),
    }
}

/// Changes a few fields, and now and then the bytes themselves.
pub fn mutate(input: &[u8], random: &mut Rng) -> Vec<u8> {
    let Some(mut requests) = decode(input).filter(|it| !it.is_empty() && random.u8(..5) > 0) else {
        return mutation::of_bytes(input, random);
    };
    for _ in 0..random.usize(1..4) {
        let [at, other] = [(); 2].map(|()| random.usize(..requests.len()));
        let request = &mut requests[at];
        match (random.u8(..12), &mut request.body) {
            (0, _) => requests.swap(at, other),
            (1, _) => requests.insert(other, requests[at].clone()),
            (2, _) => request.free.push(random.u64(..8)),
            (3, _) => request.call = random.u64(..3),
            (4, _) => request.data = mutation::of_bytes(&request.data, random).into(),
            (5, _) => request.allocate.iter_mut().for_each(|it| change(&mut it.size, random)),
            (_, Some(Body::Read(span) | Body::Write(span))) => {
                change(
                    [&mut span.buffer, &mut span.offset, &mut span.length][random.usize(..3)],
                    random,
                );
            }
            _ => match random.choice(tensors(request)) {
                Some(tensor) => change_tensor(tensor, random),
                None => change([&mut request.more, &mut request.cancel][random.usize(..2)], random),
            },
        }
    }
    requests.iter().flat_map(Request::encode_length_delimited_to_vec).collect()
}
