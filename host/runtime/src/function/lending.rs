//! Lends a model's large weights to work that may copy them, such as planning, and spills each one
//! that the work lets go of. So a weight that a kernel repacks or a device takes is resident once.

use std::borrow::Cow;
use std::mem;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use crate::ir::Module;
use crate::tensor::{Batch, Pages};
use crate::{Array, Result};

/// One weight's data, for as long as the work or its result uses that.
struct Loan {
    bytes: Bytes,
    pages: Weak<Pages>,
    /// Lasts while the work is under way. A loan that outlasts it is being used in place.
    work: Weak<()>,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // If nothing else holds the weight, this frees it, and there is nothing to spill.
        drop(mem::take(&mut self.bytes));
        if let Some(pages) = self.pages.upgrade().filter(|_| self.work.strong_count() > 0) {
            pages.spill();
        }
    }
}

/// Gives `work` the module with its large weights on loan. They are pending, so that what is folded
/// from one is computed just before it goes to the device. If `is_dry`, nothing is spilled, and the
/// result must never be run.
pub(super) fn lend<T>(
    module: Cow<'_, Module>,
    is_dry: bool,
    work: impl FnOnce(Cow<'_, Module>) -> Result<T>,
) -> Result<T> {
    if !module.arrays().any(|array| array.pages().is_some()) {
        return work(module);
    }
    let (mut module, batch, under_way) = (module.into_owned(), Batch::new(is_dry), Arc::new(()));
    let token = if is_dry { Weak::new() } else { Arc::downgrade(&under_way) };
    module.edit_arrays(&mut |array| {
        let Some(pages) = array.pages().cloned() else { return };
        // A loan starts only when the weight is read, so work that fails early spills nothing.
        let (bytes, work) = (array.bytes().clone(), token.clone());
        let lend = || Ok(Bytes::from_owner(Loan { bytes, pages, work }));
        let data = batch.add(array.size(), 0, lend);
        *array = Array::later(array.dtype(), array.shape(), data);
    });
    let result = work(Cow::Owned(module));
    batch.check()?;
    result.and_then(|result| if is_dry { Ok(result) } else { batch.settle().map(|()| result) })
}

/// Gives `work` one weight on loan.
pub(super) fn lend_array<T>(array: &Array, work: impl FnOnce(&Array) -> Result<T>) -> Result<T> {
    let Some(pages) = array.pages().cloned() else { return work(array) };
    let under_way = Arc::new(());
    let loan = Loan { bytes: array.bytes().clone(), pages, work: Arc::downgrade(&under_way) };
    let lent = Array::from_bytes(array.dtype(), array.shape(), Bytes::from_owner(loan))?;
    let result = work(&lent);
    drop(lent);
    result
}

/// To be called after reading every weight, which has made the spilled ones resident again.
pub(super) fn trim(module: &Module) {
    module.arrays().filter_map(|array| array.pages()?.upgrade()).for_each(|pages| pages.trim());
}
