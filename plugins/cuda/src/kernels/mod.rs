//! The launchers: for each form, what to queue for a call. None waits for the GPU or allocates from
//! the driver, and all that a kernel needs to know travels in its parameters. So all can be
//! recorded.

mod accumulate;
mod attention;
mod conv;
mod elementwise;
mod gemm;
mod generated;
mod indexing;
mod job;
mod map;
mod matmul;
mod packed_product;
mod reduce;
mod rotary;
mod rows;
mod sequence;
mod top;
mod view;
mod window;

use plugbay_api::kernel::{Call, KernelSpec, Kind, Setup};
use plugbay_api::{Registrar, Result};

pub use self::generated::Generated;
use self::job::Job;
use crate::device::Gpu;

type Spec = KernelSpec<Gpu>;

/// Takes the kernels of the `cuda` kind.
struct Kernels<'a, 'b> {
    registrar: &'a mut Registrar<'b>,
    kind: Kind<Gpu>,
}

impl Kernels<'_, '_> {
    fn add(
        &mut self,
        spec: Spec,
        queue: impl Fn(&Job) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.registrar.kernel(&self.kind, spec.recordable(), move |call| queue(&Job::new(call)?))
    }

    fn add_prepared<S: Send + Sync + 'static>(
        &mut self,
        spec: Spec,
        prepare: fn(&Setup<Gpu>) -> Result<S>,
        queue: fn(&S, &Call<Gpu>) -> Result<()>,
    ) -> Result<()> {
        self.registrar.prepared_kernel(&self.kind, spec.recordable(), prepare, queue)
    }
}

pub fn register(registrar: &mut Registrar, kind: Kind<Gpu>) -> Result<()> {
    let mut kernels = Kernels { registrar, kind };
    [
        attention::register,
        conv::register,
        elementwise::register,
        generated::register,
        indexing::register,
        matmul::register,
        packed_product::register,
        reduce::register,
        rotary::register,
        rows::register,
        sequence::register,
        top::register,
        window::register,
    ]
    .into_iter()
    .try_for_each(|register| register(&mut kernels))
}
