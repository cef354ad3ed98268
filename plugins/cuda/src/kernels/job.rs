//! One call of a kernel, with its device current: its arguments as addresses, and launching.

use std::cell::RefCell;
use std::ffi::c_void;

use plugbay_api::kernel::{Call, Node, Setup};
use plugbay_api::{Code, DType, Error, Result};

use super::view::{PACK_BYTES, View};
use crate::device::{self, Gpu};
use crate::modules::catalog::Variant;
use crate::modules::parameters::{BLOCK, Shared};
use crate::nvidia::blas::{Addresses, Problem};
use crate::nvidia::context::{Current, Function, Launch, Stream};

/// The most blocks along a grid's second or third axis.
pub const MOST_BLOCKS_ACROSS: i64 = 65_535;

/// The threads that run in step.
pub const WARP: i64 = 32;

/// A kernel: its module, and its name there.
pub type Kernel = (Variant, &'static str);

pub fn div_ceil(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

pub struct Grid {
    pub blocks: [i64; 3],
    pub threads: i64,
    /// The same in every launch of a kernel.
    pub shared_bytes: u32,
}

impl Grid {
    pub fn new(blocks: [i64; 3], threads: i64) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// At least this many threads, in blocks of `block`.
    pub fn covering(threads: i64, block: u32) -> Self {
        Self::new([div_ceil(threads, block.into()), 1, 1], block.into())
    }
}

/// Scratch memory that the host has given.
struct Block {
    address: u64,
    bytes: i64,
    is_taken: bool,
}

pub struct Job<'a> {
    pub node: &'a Node<'a, Gpu>,
    /// `None` while the node is being prepared.
    call: Option<&'a Call<'a, Gpu>>,
    pub gpu: &'a Gpu,
    pub stream: &'a Stream,
    pub current: Current<'a>,
    scratch: RefCell<Vec<Block>>,
}

impl<'a> Job<'a> {
    pub fn new(call: &'a Call<'a, Gpu>) -> Result<Self> {
        Self::on(call, Some(call), call.stream()?)
    }

    pub fn preparing(setup: &'a Setup<'a, Gpu>) -> Result<Self> {
        Self::on(setup, None, setup.stream()?)
    }

    fn on(
        node: &'a Node<'a, Gpu>,
        call: Option<&'a Call<'a, Gpu>>,
        stream: &'a Stream,
    ) -> Result<Self> {
        let (gpu, scratch) = (node.device(), RefCell::default());
        Ok(Self { node, call, gpu, stream, current: gpu.context.current()?, scratch })
    }

    pub fn call(&self) -> Result<&'a Call<'a, Gpu>> {
        self.call.ok_or_else(|| Error::new(Code::Internal, "the node is only being prepared"))
    }

    pub fn is_recorded(&self) -> bool {
        self.stream.is_capturing
    }

    pub fn input(&self, index: usize) -> Result<View<'a>> {
        View::new(&*self.node.input(index)?)
    }

    pub fn optional_input(&self, index: usize) -> Result<View<'a>> {
        self.node.optional_input(index).map_or(Ok(View::ABSENT), |input| View::new(&input))
    }

    /// The only output.
    pub fn output(&self) -> Result<View<'a>> {
        View::new(&self.node.describe_output(0)?)
    }

    /// An integer attribute that is on or off, as 1 or 0.
    pub fn flag(&self, name: &str) -> Result<u32> {
        Ok((self.node.attribute(name).int()? != 0).into())
    }

    pub fn fault(&self) -> Result<u64> {
        Ok(device::address(self.call()?.fault()?.at()?))
    }

    /// Memory from the host's cache, aligned for packs, that lasts until the work has finished.
    pub fn scratch(&self, bytes: i64) -> Result<u64> {
        let mut blocks = self.scratch.borrow_mut();
        let free = blocks.iter_mut().filter(|block| !block.is_taken && block.bytes >= bytes);
        if let Some(block) = free.min_by_key(|block| block.bytes) {
            block.is_taken = true;
            return Ok(block.address);
        }
        let memory = self.call()?.scratch(DType::U8, (bytes + PACK_BYTES - 1) as usize)?;
        let address = device::address(memory.at()?).next_multiple_of(PACK_BYTES as u64);
        blocks.push(Block { address, bytes, is_taken: true });
        Ok(address)
    }

    /// Scratch memory for a view that has no gaps.
    pub fn scratch_like<'v>(&self, view: View<'v>) -> Result<View<'v>> {
        let address =
            if view.count() == 0 { 0 } else { self.scratch(view.count() * view.width())? };
        Ok(View { address, ..view })
    }

    /// Does one piece of the work, whose scratch memory then serves the next.
    pub fn reusing_scratch(&self, piece: impl FnOnce() -> Result<()>) -> Result<()> {
        let before: Vec<_> = self.scratch.borrow().iter().map(|block| block.is_taken).collect();
        piece()?;
        for (index, block) in self.scratch.borrow_mut().iter_mut().enumerate() {
            block.is_taken = before.get(index) == Some(&true);
        }
        Ok(())
    }

    /// About as many threads as the GPU runs at once.
    pub fn resident_threads(&self) -> i64 {
        self.gpu.context.card.multiprocessors * 2048
    }

    /// Launches at least this many threads, in blocks of `block`.
    pub fn launch<P: Shared>(
        &self,
        kernel: Kernel,
        threads: i64,
        block: u32,
        parameters: &P,
    ) -> Result<()> {
        self.launch_grid(kernel, Grid::covering(threads, block), parameters)
    }

    pub fn launch_grid<P: Shared>(
        &self,
        (variant, name): Kernel,
        grid: Grid,
        parameters: &P,
    ) -> Result<()> {
        let function = self.gpu.modules.function(variant, name, P::NAME, grid.shared_bytes)?;
        // SAFETY: the function's name says that it takes a `P`.
        unsafe { self.launch_function(function, grid, parameters) }
    }

    /// # Safety
    /// The function is one of the plugin's own, and takes a `P`.
    pub unsafe fn launch_function<P: Shared>(
        &self,
        function: Function,
        grid: Grid,
        parameters: &P,
    ) -> Result<()> {
        if grid.blocks[0] > i32::MAX.into() {
            return Err(Error::new(Code::OutOfRange, "the input is too large for one launch"));
        }
        let mut arguments = [(&raw const *parameters).cast::<c_void>().cast_mut()];
        let launch = Launch {
            grid: grid.blocks.map(|blocks| blocks as u32),
            block: [grid.threads as u32, 1, 1],
            shared_bytes: grid.shared_bytes,
            awaits_last_launch: true,
        };
        // SAFETY: the caller's promise. Launchers fill the parameters from the call's arguments,
        // which the host has checked against the form and keeps until the work is done.
        unsafe { self.current.launch(self.stream, function, &launch, arguments.as_mut_ptr()) }
    }

    /// Launches a kernel whose threads share a loop over this many items.
    pub fn launch_loop<P: Shared>(&self, kernel: Kernel, items: i64, parameters: &P) -> Result<()> {
        self.launch(kernel, items.min(16 * self.resident_threads()), BLOCK, parameters)
    }

    /// Queues a product on cuBLASLt, and says whether it took it.
    pub fn blas(&self, problem: &Problem, at: Addresses) -> Result<bool> {
        let scratch = |bytes| self.scratch(bytes as i64);
        // SAFETY: as in `launch`.
        unsafe { self.gpu.blas.multiply(&self.current, self.stream, problem, at, scratch) }
    }
}
