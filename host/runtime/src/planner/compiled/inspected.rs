//! A part that also runs without the compiler, so that the two results can be compared.

use std::sync::Arc;

use crate::Result;
use crate::device::Instance;
use crate::executor::{Use, compile};
use crate::kernels::{Data, OpContext, Part, Source};
use crate::ops::{Node, Program};
use crate::planner::partition::lower;

pub(super) struct Inspected {
    /// The one whose compiler it was given to.
    pub instance: Arc<Instance>,
    pub compiled: Arc<dyn Part>,
    pub program: Program,
}

impl Part for Inspected {
    fn name(&self) -> &str {
        self.compiled.name()
    }

    fn reads_sizes(&self) -> bool {
        self.compiled.reads_sizes()
    }

    /// On any other device, such as the reference, its nodes run one by one.
    fn run(&self, context: &OpContext<'_>, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        if Arc::ptr_eq(&context.device.queue().instance, &self.instance) {
            return self.compiled.run(context, inputs);
        }
        let program = lower(self.program.clone(), context.device)?;
        let label = |node: &Node| node.op.to_string();
        compile(context.device, program, Use::Op, false, &label)?.0.apply(context, inputs)
    }
}
