//! Where an eager op runs, and what becomes of an input that is somewhere else.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::{Device, Tensor};
use crate::ops::Op;
use crate::plugin::PerProcess;
use crate::{Code, Error, Result};

/// What an eager op does with an input that is on another device than the op. Shapes and axes may
/// be anywhere, and [`Tensor::to`] and the inputs of a function are always copied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// It fails with `FailedPrecondition`.
    Refuse,
    /// It copies the input, and warns once for each op and pair of devices: through `tracing` if
    /// the program has a subscriber, and on stderr if not.
    Warn,
    /// It copies the input.
    #[default]
    Copy,
}

impl Placement {
    /// Applies the policy to input `index` of an op on `device`, which is not there.
    pub(super) fn allow(
        self,
        op: &Op,
        index: usize,
        input: &Tensor,
        device: &Device,
    ) -> Result<()> {
        static WARNED: LazyLock<PerProcess<Mutex<HashSet<String>>>> =
            LazyLock::new(Default::default);
        let fact =
            || format!("{op} runs on {device:?}, but input {index} is on {:?}", input.device());
        match self {
            Self::Copy => {}
            Self::Refuse => {
                let message =
                    format!("{}; copy it with `to`, or set a placement that copies", fact());
                return Err(Error::new(Code::FailedPrecondition, message));
            }
            Self::Warn if !WARNED.get().lock().insert(fact()) => {}
            Self::Warn if tracing::dispatcher::has_been_set() => {
                tracing::warn!(target: "plugbay::placement", "{}, so it is copied", fact());
            }
            Self::Warn => _ = writeln!(io::stderr(), "plugbay: {}, so it is copied", fact()),
        }
        Ok(())
    }
}

/// The device for an op whose caller named none: that of the first input on a wrapper, or else of
/// the first that is not on the CPU.
#[inline]
pub(crate) fn device_for<'a>(first: &'a Tensor, others: &[&'a Tensor]) -> &'a Device {
    let weight = |device: &Device| (device.is_wrapper(), !device.is_cpu());
    (others.iter().map(|tensor| tensor.device()))
        .fold(first.device(), |best, next| if weight(next) > weight(best) { next } else { best })
}
